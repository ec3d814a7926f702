import pytest

from tests.reference.conftest import run as run
from tests.reference.jobs import save_model


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", initializer_range=0.1)
