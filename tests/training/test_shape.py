"""A run's length in tokens, and its batch ramp."""

import os
import signal
from pathlib import Path

import pytest

from tests import cases
from tests.launch.jobs import wait_for
from tests.training.runs import column, summary

RATE = "optim.lr_scaling=sqrt optim.reference_batch_size=8 optim.decay_steps=8 model.dropout=0.1"
RAMP = f"{RATE} train.batch_ramp=[[2,2],[5,4]] train.global_batch_size=8 train.steps=8"
SIZES = [2, 2, 4, 4, 4, 8, 8, 8]


def killed(stack, world, step, once_there_is):
    calls = iter(range(1, 100))

    def stop_signal():
        if next(calls) == step:
            wait_for(Path(once_there_is).exists)
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    return stop_signal


def test_a_ramp_gives_the_losses_of_restarts_by_hand_even_if_it_is_killed(run):
    layout = "mesh.pp=2 schedule=zb_h1 train.micro_batch_size=1"
    for last_step, size in ((2, 2), (5, 4), (8, 8)):
        run(f"{RATE} {layout} train.steps={last_step} train.global_batch_size={size} run.dir=hand")
    said = run(f"{RAMP} {layout}").said
    assert "From step 3, the global batch is 4" in said
    for name in ("loss", "grad_norm", "lr", "tokens", "global_batch_size"):
        assert column(f"train/{name}") == column(f"train/{name}", "hand")
    assert column("train/global_batch_size") == SIZES

    interrupted = f"{RAMP} checkpoint.every=3 run.dir=killed"
    with pytest.raises(AssertionError, match="Its process ended"):
        run(f"{interrupted} {layout}", killed, 5, "killed/checkpoints/step-3")
    assert run(f"{interrupted} mesh.tp=2 mesh.dp=2").result == 0
    assert summary("killed")["starts"] == [1, 4]
    assert column("train/loss", "killed") == pytest.approx(column("train/loss", "hand"), abs=1e-5)
    for name in ("train/lr", "train/tokens", "train/global_batch_size"):
        assert column(name, "killed") == column(name, "hand")


def test_each_size_has_its_own_speed_and_prediction(run):
    run(f"{RAMP} mesh.pp=2 train.micro_batch_size=1 train.noise_scale_every=1")
    speeds, times = column("train/tokens_per_s"), column("train/step_s")
    assert [round(a * b / 16) for a, b in zip(speeds, times, strict=True)] == SIZES
    for name, sign in (("train/predicted_step_s", 1), ("pipeline/ideal_idle_fraction", -1)):
        at_2, at_4, at_8 = (sign * column(name)[SIZES.index(size)] for size in (2, 4, 8))
        assert at_2 < at_4 < at_8
    assert summary()["train/predicted_step_s"] == column("train/predicted_step_s")[-1]


def test_tokens_end_a_run_with_the_step_that_reaches_them(run):
    ramp = "train.batch_ramp=[[2,2]]"
    run(f"{ramp} train.tokens=130")
    assert column("train/tokens") == [32, 64, 128, 192]
    assert "the end of train.tokens=130" in run(f"{ramp} train.tokens=130").said
    run("train.global_batch_size=1 train.tokens=224")
    assert column("train/tokens")[4:] == [208, 224]


def test_verify_takes_a_ramp(pool):
    cases.assert_matches(pool(2), "mesh.pp=2 train.batch_ramp=[[2,2]]")
