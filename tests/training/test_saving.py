"""The loop with background saves, checkpoint.keep_best and checkpoint.new_data."""

import errno
import itertools
import json
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.training.runs import column, command_in, saved, summary, write_sequences
from trainer.cli import main
from trainer.errors import InputError, RunError
from trainer.report.ranking import Cell, ranking
from trainer.report.subject import subject
from trainer.runs.run import read_run


def slow_disk(stack, world, until_step, fails=False):
    """No file is written before `until_step` is under way, which fails if `fails` is set."""
    from trainer.checkpoint import saving
    from trainer.engine.engine import Engine

    write, train_batch = saving.write_tensors, Engine.train_batch
    released, steps = threading.Event(), itertools.count(1)

    def writing(*args):
        assert released.wait(20), "training has waited for the save"
        time.sleep(0.3 * fails)
        return write(*args)

    def training(*args):
        if next(steps) == until_step:
            released.set()
            if fails:
                raise RunError("The step failed.")
        return train_batch(*args)

    stack.enter_context(patch.object(saving, "write_tensors", writing))
    stack.enter_context(patch.object(Engine, "train_batch", training))


def files(folder, step):
    manifest = Path(folder, "checkpoints", f"step-{step}", "manifest.json")
    return json.loads(manifest.read_text())["files"]


def test_training_goes_on_during_a_save_which_has_the_bits_of_its_own_step(run):
    common = "mesh.pp=2 train.steps=6 checkpoint.every=3"
    assert run(common, slow_disk, 6).result == 0
    run(f"{common} checkpoint.background=false run.dir=foreground")
    assert [files("run", n) for n in (3, 6)] == [files("foreground", n) for n in (3, 6)]
    assert [bool(pause) for pause in column("train/checkpoint_s")] == [False, False, True] * 2


def test_a_failed_step_lets_the_save_in_flight_end(run):
    outcome = run("mesh.pp=2 train.steps=6 checkpoint.every=3", slow_disk, 5, True)
    assert outcome.result == "The step failed." and saved() == ["step-3"]


def full_disk(stack, world):
    if world.rank == 1:
        full = OSError(errno.ENOSPC, "No space left on device")
        stack.enter_context(patch("trainer.checkpoint.saving.write_tensors", side_effect=full))


def test_a_failed_background_save_fails_the_run_before_the_next_save(run):
    common = "mesh.pp=2 checkpoint.keep=1 checkpoint.every=20"
    run(f"{common} train.steps=1")
    outcome = run(f"{common} train.steps=90", full_disk)
    assert "step-20 failed: No space left" in outcome.result and saved() == ["step-1"]
    assert summary()["status"] == "failed" and summary()["steps"] < 39


def no_room(stack, world):
    full = OSError(errno.ENOSPC, "No space left on device")
    stack.enter_context(patch("trainer.checkpoint.saving.write_tensors", side_effect=full))


def test_a_failed_save_speaks_of_earlier_checkpoints_only_if_there_are_any(run):
    first = run("train.steps=1", no_room).result
    assert "no checkpoint yet" in first and "resume" not in first and "Earlier" not in first
    run("train.steps=1")
    assert "Earlier checkpoints are whole" in run("train.steps=2", no_room).result


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ("data.path=second.npy checkpoint.new_data=true train.epochs=1", 5),
        ("data.path=first.npy train.global_batch_size=8 train.tokens=384", 4),
    ],
)
def test_a_resumed_run_announces_the_length_that_it_has(run, keys, steps):
    write_sequences("first.npy", 40)
    write_sequences("second.npy", 12, seed=1)
    run("data.path=first.npy train.steps=2")
    run(keys)
    assert summary()["steps"] == steps
    assert f"The run of {steps} steps" in Path("run/plan.json").read_text()


def test_the_best_checkpoint_is_kept_across_a_resume_and_exported(run):
    """Training on three token values first helps on a set with six, and then harms."""
    write_sequences("narrow.npy", 50, values=3)
    write_sequences("wide.npy", 8, values=6)
    common = (
        "data.path=narrow.npy data.eval_path=wide.npy train.eval_every=2 checkpoint.keep=1 "
        "checkpoint.keep_best=true optim.lr=0.03 optim.lr_decay=constant mesh.pp=2"
    )
    run(f"{common} train.steps=12")
    run(f"{common} train.steps=16")
    losses = {step: loss for step, loss in enumerate(column("eval/loss"), 1) if loss}
    best = min(losses, key=losses.get)
    assert best < 12 and set(saved()) == {"best.json", f"step-{best}", "step-16"}
    assert main(["export", "--best", "run", "best"]) == 0
    assert main(["export", f"run/checkpoints/step-{best}", "named"]) == 0
    np.testing.assert_equal(*(load_file(f"{name}/model.safetensors") for name in ("best", "named")))

    write_sequences("wide.npy", 8, seed=1, values=6)
    assert "chooses anew from step 18" in run(f"{common} train.steps=18").said
    assert saved() == ["best.json", "earlier-best-step-4", "step-18"]


def test_new_data_is_read_from_its_start_with_the_step_and_the_tokens_kept(run):
    write_sequences("first.npy", 40)
    write_sequences("second.npy", 12, seed=1)
    run("data.path=first.npy train.steps=2")
    second = "data.path=second.npy optim.lr=0"
    run(f"{second} train.epochs=1 checkpoint.init_from=run run.dir=anew")
    for epochs in (0.3, 1):  # the second start finds the same data, and goes on in it
        assert run(f"{second} train.epochs={epochs} checkpoint.new_data=true").result == 0
    assert column("train/tokens") == [64, 128, 192, 256, 320]
    assert column("train/loss")[2:] == pytest.approx(column("train/loss", "anew"), abs=1e-6)


@pytest.mark.parametrize("change", ["", "data.path=second.npy checkpoint.new_data=true"])
def test_a_run_that_goes_on_without_held_out_data_shows_no_earlier_loss_as_its_own(run, change):
    write_sequences("first.npy", 40)
    write_sequences("second.npy", 40, seed=1)
    first = "data.path=first.npy data.eval_path=second.npy train.steps=2 train.eval_at_start=true"
    assert ", held out " in run(first).said
    assert ", held out " not in run(f"data.path=first.npy train.steps=4 {change}").said
    assert not [name for name in summary() if name.startswith("eval/")]
    assert list(read_run(Path("run")).history.curves["eval/loss"].steps) == [2]
    assert main(["export", "run", "model"]) == 0
    # The card gives each figure's step, and names only the data that the run last read.
    assert ("eval/loss" in Path("model/README.md").read_text()) == (not change)


def test_the_way_out_works_when_new_data_was_never_saved_and_the_report_dates_the_data(run):
    write_sequences("first.npy", 40)
    write_sequences("second.npy", 40, seed=1)
    run("data.path=first.npy train.steps=2 checkpoint.new_data=true")
    assert "Data" in subject(read_run(Path("run")))
    anneal = "data.path=second.npy train.steps=4 checkpoint.new_data=true train.eval_every=2"
    failed = run(anneal, slow_disk, 1, True)
    assert failed.result == "The step failed." and "eval_every=2 does nothing" in failed.said
    again = ["stagewise", "--from", "run", "run.dir=run"]
    with pytest.raises(InputError, match=r"add checkpoint\.new_data=true\.$"):
        run(again)
    with pytest.raises(InputError, match="own settings") as refusal:
        run([*again, "model.layers=3"])
    assert run(command_in(str(refusal.value))).result == 0
    run([*again, "train.steps=5"])
    assert "second.npy" in subject(read_run(Path("run")))["Data from step 3"]


def test_a_sweep_takes_the_runs_own_verdict_on_divergence(run):
    for name, lr in (("wild", 0.8), ("calm", 0.003)):
        run(f"train.steps=4 optim.lr={lr} optim.lr_decay=constant run.dir={name}")
    with patch("trainer.report.ranking._UNTRAINED_LOSS", 1e9):  # for runs without a verdict
        jobs = ranking([Cell((name,), "completed", Path(name)) for name in ("wild", "calm")])
    found = [(job["job"], job["rank"], job["diverged"]) for job in jobs]
    assert found == [("calm", 1, False), ("wild", None, True)]
