"""A run that ends diverged has failed, a healthy one has not, and an empty step has no loss."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tests.training.runs import TINY, at_step_2, column, saved, summary, write_sequences
from tests.training.test_rough_handling import spoiled, terminate
from trainer.checkpoint.folder import offered
from trainer.cli import main
from trainer.launch.sweeps import multirun
from trainer.runs.run import read_run

CONSTANT = "optim.lr_decay=constant"


@pytest.mark.parametrize(
    "keys",
    [
        "train.steps=5 optim.lr=3",
        "train.steps=1 optim.lr=30",  # no step sees the damage
        "train.steps=2 optim.lr=1e15",  # the loss is that of a uniform guess
        "train.steps=3 optim.lr=30 checkpoint.enabled=false",
    ],
)
def test_a_run_that_ends_diverged_fails_however_often_it_is_started(run, keys):
    for _ in range(2):
        assert str(run(keys).result).startswith("The run has diverged")
        assert (summary()["status"], summary()["diverged"]) == ("failed", True)


def test_the_checkpoint_before_a_ruinous_last_update_is_kept_and_offered(run):
    common = f"{CONSTANT} checkpoint.keep=1"
    run(f"{common} train.steps=2")
    assert "last sound checkpoint" in run(f"{common} train.steps=3 optim.lr=30").result
    assert offered(Path("run"))[0].folder.name == "step-2"


def test_a_run_that_was_stored_as_completed_and_diverged_has_failed(run):
    keys = "train.steps=3 optim.lr=30"
    run(keys)
    stored = summary() | {"status": "completed", "cause": None}
    Path("run/summary.json").write_text(json.dumps(stored))
    assert read_run(Path("run")).summary["status"] == "failed"
    assert "has diverged" in run(keys).result


def easy_then_hard(easy_steps):
    """One token fills so many steps, and after them a step holds only others."""
    hard = np.random.default_rng(0).integers(2, 200, size=64)
    np.save("tokens.npy", np.concatenate([np.ones(64 * easy_steps + 1, int), hard]))
    return f"data.path=tokens.npy data.shuffle=false {CONSTANT} optim.lr=0.1"


def assert_sound_despite_the_last_loss():
    losses = column("train/loss")
    assert losses[-1] > 2 * max(losses[0], math.log(512))
    assert summary()["diverged"] is False and not list(Path("run").rglob("diverged"))


@pytest.mark.parametrize("starts", [[11], [10, 11]])
def test_a_hard_last_batch_is_no_divergence(run, starts):
    keys = easy_then_hard(10)
    assert [run(f"{keys} train.steps={steps}").result for steps in starts] == [0] * len(starts)
    assert_sound_despite_the_last_loss()


def test_a_run_that_is_stopped_on_a_hard_batch_resumes_from_there(run):
    keys = easy_then_hard(10)
    run(f"{keys} train.steps=9")
    outcome = run(f"{keys} train.steps=20", at_step_2, terminate)
    assert outcome.result == 143 and "To go on from step-11" in outcome.said
    assert_sound_despite_the_last_loss()


def test_harder_new_data_is_no_divergence(run):
    run(f"{easy_then_hard(10)} train.steps=10")
    write_sequences("other.npy", 8)
    keys = "data.path=other.npy checkpoint.new_data=true optim.lr=1e-4 train.steps=13"
    assert run(f"{keys} checkpoint.every=1").result == 0
    assert_sound_despite_the_last_loss()
    assert saved() == ["step-12", "step-13"]


def test_one_skipped_last_step_is_no_divergence(run):
    assert run("train.steps=2", spoiled, [2], "loss").result == 0
    assert summary()["train/loss"] is None and summary()["diverged"] is False


def without_targets(stack, world, steps):
    from trainer.data.stream import Stream

    read = Stream.read

    def masked(self, first, count):
        sequences = read(self, first, count)
        if first // 4 + 1 in steps:
            sequences.labels[:] = -100
        return sequences

    stack.enter_context(patch.object(Stream, "read", masked))


@pytest.mark.parametrize(("model", "empty"), [("", [1, 3]), ("model=tiny_moe", [2, 3])])
def test_a_step_with_no_trained_token_has_no_loss(run, model, empty):
    outcome = run(f"{model} train.steps=3", without_targets, empty)
    losses = column("train/loss")
    assert outcome.result == 0 and "step 3/3  loss -" in outcome.said
    assert [step for step, loss in enumerate(losses, 1) if loss is None] == empty
    assert column("train/router_loss")[2] is None and column("train/skipped_steps")[2] == 0
    assert [summary()["train/loss"]] == list(filter(None, losses))

    metrics = Path("run/metrics.jsonl")  # the releases logged a 0
    metrics.write_text(metrics.read_text().replace('"train/loss": null', '"train/loss": 0.0'))
    assert list(read_run(Path("run")).history.curves["train/loss"].values) == [
        summary()["train/loss"]
    ]


def test_a_diverged_job_gives_its_sweep_no_objective_and_does_not_run_again(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("hearer.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Hearer(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print(job_return.return_value, file=open('returned', 'a'))\n"
    )
    sweep = ["-m", *TINY.split(), "run.dir=sweep", "train.steps=3", "optim.lr=30,0.003"]
    sweep += ["run.objective=train/loss", "+hydra.callbacks.hearer._target_=hearer.Hearer"]
    assert main([*sweep, "launcher.max_restarts=2"]) == 1
    output = capfd.readouterr()
    assert "optim.lr=30 failed: The run has diverged" in output.out
    assert "Restart" not in output.err
    with patch.object(multirun, "start", side_effect=AssertionError):
        assert main(sweep) == 1
    (calm,) = Path("sweep").glob("optim.lr=0.003-*")
    assert Path("returned").read_text().split() == ["None", str(summary(calm)["train/loss"])] * 2
