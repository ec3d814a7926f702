import pytest

from tests.losses.jobs import settled
from tests.reference.jobs import save_model, trained
from trainer.config.mesh import Mesh


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", initializer_range=0.1)


@pytest.fixture
def run(pool):
    """Starts a run. Its result is the exit status, or the error that the ranks raise."""

    def start(overrides, mishap=None, *args):
        config = settled(overrides)
        return pool(Mesh.of(config.mesh).size).run(trained, config, mishap, *args)[0]

    return start
