from functools import cache

import pytest
import torch

from tests.checkpoint.conftest import train  # noqa: F401
from tests.transformers_backend import tiny


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    """Tiny products are far slower on threads that wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published(kind, **settings)` is the folder of a tiny model. Tests must not change it."""

    @cache
    def folder(kind, **changes):
        return tiny.save_tiny(tiny.small_settings(kind, **changes), tmp_path_factory.mktemp(kind))

    return folder
