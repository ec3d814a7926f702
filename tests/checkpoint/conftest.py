import json
from pathlib import Path

import pytest

from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.hub.adapter import adapter_keys
from trainer.training.preflight import preflight


def _train(world, config):
    from trainer.training.loop import train

    return train(config, world, lambda: 0, lambda facts: None)


@pytest.fixture(scope="session")
def train(pool):
    """Trains in `folder` on the real engine, and gives the loss of every step so far."""

    def run(folder, *overrides):
        quick = ["hardware=cpu", "partition=analytic", "wandb.mode=disabled", f"run.dir={folder}"]
        config, _ = preflight(compose([*quick, *overrides], adapter_keys=adapter_keys))
        size = Mesh.of(config.mesh).size
        assert pool(size).run(_train, config) == [0] * size
        rows = Path(folder, "metrics.jsonl").read_text().splitlines()
        return {row["step"]: row["train/loss"] for row in map(json.loads, rows)}

    return run
