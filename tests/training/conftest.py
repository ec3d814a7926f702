from pathlib import Path

import pytest

from tests.training.runs import TINY, train_on_rank
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.training.preflight import ready


@pytest.fixture
def run(pool, tmp_path, monkeypatch):
    """Starts a run in the folder `run`. A mishap may patch the ranks, and give the stop signal."""
    monkeypatch.chdir(tmp_path)

    def start(overrides, mishap=None, *args):
        if isinstance(overrides, str):
            config = compose(f"{TINY} run.dir=run {overrides}".split())
        else:
            _, flag, earlier, *keys = overrides
            assert flag == "--from"
            config = compose(keys, earlier=Path(earlier))
        config = ready(config)
        return pool(Mesh.of(config.mesh).size).run(train_on_rank, config, mishap, *args)[0]

    return start
