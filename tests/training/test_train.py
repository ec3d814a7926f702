import json
import math
from unittest.mock import patch

import numpy as np
import pytest

from tests import cases

QUIET = "wandb.mode=disabled checkpoint.enabled=false"


def _train(world, overrides, small=cases.SMALL):
    from trainer.errors import RunError
    from trainer.training.loop import train

    with patch.object(cases, "SMALL", small):
        config, _ = cases.resolve(f"{QUIET} {overrides}", world.size)
    try:
        return train(config, world, lambda: 0, lambda facts: None)
    except RunError as error:
        return str(error)


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_noise_scale_of_a_problem_with_a_closed_form(pool, tmp_path):
    values, at, seq_len = 64, 0.025, 16
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(values, size=200_000))
    model = f"model._target_=tests.users_models.quadratic model.args={{values:{values},at:{at}}}"
    overrides = (
        f"mesh.pp=2 run.dir={tmp_path} data.path={tmp_path / 'tokens.npy'} optim=sgd "
        "optim.lr=1e-12 train.steps=100 train.noise_scale_every=1 schedule.microbatches=4"
    )
    small = f"model=custom {model} data.seq_len={seq_len} partition=analytic schedule=gpipe"
    assert pool(4).run(_train, overrides, small) == [0] * 4
    variance, signal = (1 - 1 / values) / seq_len, values * (at - 1 / values) ** 2
    assert rows(tmp_path)[-1]["train/critical_batch_size"] == pytest.approx(
        variance / signal, rel=0.2
    )


def test_measuring_noise_and_evaluating_leave_training_alone(pool, tmp_path):
    common = "mesh.pp=2 schedule=zb_h1 model.tie_embeddings=true model.dropout=0.1 train.steps=4"
    extras = {"plain": "", "busy": "train.noise_scale_every=2 train.eval_every=3"}
    for name, extra in extras.items():
        pool(2).run(_train, f"{common} data.eval_fraction=0.01 run.dir={tmp_path / name} {extra}")
    plain, busy = (rows(tmp_path / name) for name in extras)
    assert [row["train/loss"] for row in busy] == [row["train/loss"] for row in plain]
    assert [row["step"] for row in busy if "eval/loss" in row] == [3, 4]


def test_epochs_decide_the_number_of_steps(pool, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(16 * 10 + 1))
    pool(1).run(
        _train, f"mesh=single run.dir={tmp_path} data.path={tmp_path / 'tokens.npy'} train.epochs=2"
    )
    assert len(rows(tmp_path)) == math.ceil(2 * 10 / 6)


def test_a_run_stops_after_three_steps_that_are_not_finite(pool, tmp_path):
    diverging = "optim=sgd optim.lr=1e15 optim.weight_decay=1e15"
    messages = pool(2).run(_train, f"mesh.pp=2 run.dir={tmp_path} {diverging} train.steps=20")
    assert messages[0] == messages[1] and "none of them was applied" in messages[0]
    assert len(rows(tmp_path)) < 20
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def _short_of_memory(world, overrides):
    import torch

    from trainer.backends.native.mlp import Mlp

    with patch.object(Mlp, "inner", lambda *args: torch.empty(2**50)):
        return _train(world, overrides)


def test_out_of_memory_names_the_stage_and_a_remedy(pool, tmp_path):
    (message,) = pool(1).run(_short_of_memory, f"mesh=single run.dir={tmp_path}")
    assert message.startswith("Stage 0 ran out of memory while running F of chunk 0")
    assert "memory" in message.split(". ", 1)[1] and "=" in message
