from types import SimpleNamespace

import pytest

from tests.data.hub import serving
from tests.data.samples import write_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STAGEWISE_CACHE", str(folder))
    return folder / "data"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tokenizer of 400 tokens."""
    folder = tmp_path_factory.mktemp("tokenizer")
    backend = write_tokenizer(folder)
    return SimpleNamespace(
        folder=folder,
        encode=lambda text: backend.encode(text).ids,
        decode=lambda ids: backend.decode(ids, skip_special_tokens=False),
    )


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with serving(tmp_path_factory.mktemp("hub"), monkeypatch) as server:
        yield server
