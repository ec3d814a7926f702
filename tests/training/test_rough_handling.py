"""Runs that diverge, fail, are moved or are started again lose nothing and say what happened."""

import json
import math
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.training.runs import at_step_2, column, command_in, saved, summary, write_sequences
from tests.training.test_train import rows
from trainer.checkpoint.resume import how_to_resume
from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError, RunError
from trainer.export.command import export
from trainer.training.preflight import ready


@pytest.mark.parametrize(
    ("epochs", "layout", "sequences"),
    [(1, "train.global_batch_size=16", 3), (1.5, "train.global_batch_size=8 mesh.dp=2", 5)],
)
def test_the_last_step_trains_on_no_more_than_the_epochs(run, epochs, layout, sequences):
    write_sequences("tokens.npy", 3)
    run(f"data.path=tokens.npy train.epochs={epochs} {layout}")
    run(f"data.path=tokens.npy train.steps=1 train.global_batch_size={sequences} run.dir=exact")
    for name in ("train/loss", "train/grad_norm", "train/tokens"):
        assert column(name) == pytest.approx(column(name, "exact"), rel=1e-5)


def test_more_epochs_go_on_with_the_first_sequence_that_was_masked(run):
    write_sequences("tokens.npy", 3)
    for epochs in (1, 2):
        run(f"data.path=tokens.npy data.shuffle=false optim.lr=0 train.epochs={epochs}")
    assert column("train/tokens") == [48, 96] and len(set(column("train/loss"))) == 1


def test_the_evaluation_covers_every_file_whatever_the_batch(run):
    write_sequences("a.npy", 600)
    write_sequences("b.npy", 40, seed=1)
    write_sequences("c.npy", 40, seed=2, values=3)
    starts = {
        "run": "data.eval_path=[a.npy,b.npy] train.global_batch_size=12",
        "wide": "data.eval_path=[a.npy,b.npy] train.global_batch_size=50 mesh.dp=2",
        "other": "data.eval_path=[a.npy,c.npy] train.global_batch_size=12",
    }
    for folder, overrides in starts.items():
        run(f"{overrides} train.steps=1 optim.lr=0 model.init_std=0.3 run.dir={folder}")
    first, wide, other = (summary(folder)["eval/loss"] for folder in starts)
    assert wide == pytest.approx(first, abs=1e-5) and abs(other - first) > 1e-3


def spoiled(stack, world, steps, field):
    from trainer.engine.engine import Engine

    real, calls = Engine.train_batch, iter(range(1, 100))

    def train_batch(*args):
        return replace(real(*args), **({field: math.nan} if next(calls) in steps else {}))

    stack.enter_context(patch.object(Engine, "train_batch", train_batch))


def test_skipped_steps_are_told_and_counted_across_a_resume(run):
    said = run("train.steps=3", spoiled, [2], "grad_norm").said
    assert "step 2 was skipped, as its gradient was not finite" in said
    said = run("train.steps=6 checkpoint.every=1", spoiled, [2], "loss").said
    assert "step 5 was skipped, as its loss was not finite" in said and "2 steps skipped" in said
    assert column("train/skipped_steps") == [0, 1, 1, 1, 2, 2]
    assert summary()["train/skipped_steps"] == 2
    assert saved() == ["step-5", "step-6"] and not list(Path("run").rglob("diverged"))


def failing_evaluation(stack, world):
    failure = RunError("The evaluation failed.")
    stack.enter_context(patch("trainer.engine.engine.Engine.eval_batch", side_effect=failure))


@pytest.mark.parametrize("due", ["", "train.eval_every=2 checkpoint.every=2"])
def test_a_failed_evaluation_costs_no_step_and_is_made_up(run, due):
    overrides = f"train.steps=3 data.eval_fraction=0.001 {due}"
    assert run(overrides, failing_evaluation).result == "The evaluation failed."
    assert saved() == [f"step-{2 if due else 3}"] and summary()["steps"] == (2 if due else 3)
    assert run(overrides).result == run(f"{overrides} run.dir=straight").result == 0
    for name in ("step", "train/loss", "eval/loss"):
        assert column(name) == column(name, "straight")


def test_a_resume_lists_each_changed_key(run):
    run("train.steps=2 optim.lr=0.006 optim.decay_steps=3 optim.clip=2")
    said = run("train.steps=5 optim.decay_steps=3 optim.clip=2").said
    assert [line.strip() for line in said.splitlines() if " was " in line] == [
        "optim.lr was 0.006 and is now 0.003",
        "train.steps was 2 and is now 5",
    ]
    assert "from step 4 to step 5 the learning rate is 0" in said


def test_the_list_covers_a_start_that_saved_nothing(run):
    run("train.steps=1")
    run("train.steps=2 optim.clip=3 checkpoint.enabled=false")
    assert "optim.clip was 3 and is now 1" in run("train.steps=2").said


BLOW_UP = "optim.lr=1e15 optim.weight_decay=1e15"


@pytest.mark.parametrize(
    "blow_up",
    [f"{BLOW_UP} train.steps=20", f"{BLOW_UP} train.steps=20 checkpoint.keep=1", "optim.lr=30"],
)
def test_a_diverged_run_keeps_offers_and_resumes_its_last_sound_checkpoint(run, blow_up):
    common = "checkpoint.every=1 optim.lr_decay=constant train.steps=7"
    run(f"{common} train.steps=3")
    export(Path("run"), Path("before"))
    outcome = run(f"{common} {blow_up}")
    assert "last sound checkpoint is" in f"{outcome}" and "step-3, which" in f"{outcome}"
    export(Path("run"), Path("after"))
    before, after = (load_file(f"{name}/model.safetensors") for name in ("before", "after"))
    np.testing.assert_equal(after, before)
    assert "Resuming from" in (said := run(common).said) and "It is kept as" in said
    run(f"{common} run.dir=straight")
    assert column("train/loss") == column("train/loss", "straight")


def test_a_run_with_no_sound_checkpoint_is_exported_only_by_name(run):
    outcome = run(f"checkpoint.every=1 train.steps=20 {BLOW_UP}")
    assert "No checkpoint here is known to be sound" in outcome.result
    with pytest.raises(InputError, match="only checkpoints that were saved as the run diverged"):
        export(Path("run"), Path("out"))
    export(Path("run/checkpoints", saved()[0]), Path("out"))


def test_a_sound_run_keeps_no_more_than_it_was_asked_to(run):
    run("train.steps=5 checkpoint.every=2 checkpoint.keep=1")
    assert saved() == ["step-5"]


def rename():
    os.rename("run", "moved")


def delete():
    shutil.rmtree("run")


def terminate():
    return signal.SIGTERM


def test_a_renamed_run_goes_on_in_one_folder(run):
    outcome = run("mesh.pp=2 train.steps=4 checkpoint.every=1", at_step_2, rename)
    assert outcome.result == 0 and "The run goes on there" in outcome.said
    assert not Path("run").exists() and saved("moved") == ["step-3", "step-4"]
    assert column("step", "moved") == [1, 2, 3, 4] and summary("moved")["steps"] == 4


def test_a_run_whose_folder_is_deleted_saves_and_stops(run):
    assert "Step 2 was saved" in run("mesh.pp=2 train.steps=4", at_step_2, delete).result
    assert saved() == ["step-2"] and summary()["steps"] == 2
    assert run(["stagewise", "--from", "run", "run.dir=run"]).result == 0
    assert column("step") == [1, 2, 3, 4]


def unreadable_data(stack, world):
    from trainer.data.stream import Stream
    from trainer.training.session import Session

    read, batches = Stream.read, Session.batches

    def failing(self, first, count):
        if first >= 8 and world.rank == 1:
            raise RunError("The file was cut short.")
        return read(self, first, count)

    def having_read_ahead(self, *args):
        found = batches(self, *args)
        self._ahead.share.exception()
        return found

    stack.enter_context(patch.object(Stream, "read", failing))
    stack.enter_context(patch.object(Session, "batches", having_read_ahead))


def test_a_run_whose_data_fails_on_one_rank_saves_and_stops(run):
    outcome = run("mesh.pp=2 train.steps=4", unreadable_data)
    assert outcome.result == "The file was cut short. Step 2 was saved." and saved() == ["step-2"]


def stopped_in_wandb(stack, world):
    stack.enter_context(patch("trainer.tracking.tracker.Tracker.stop_requested", True))


@pytest.mark.parametrize(
    ("stop", "status", "step"), [((at_step_2, terminate), 143, 2), ((stopped_in_wandb,), 130, 1)]
)
def test_a_stopped_run_prints_the_command_that_resumes_it(run, stop, status, step):
    outcome = run("mesh.pp=2 train.steps=4 optim.lr=0.02 run.name=n checkpoint.resume=never", *stop)
    assert outcome.result == status and f"To go on from step-{step}: " in outcome.said
    outcome = run(command_in(outcome.said))
    assert outcome.result == 0 and "differ" not in outcome.said
    assert column("step") == [1, 2, 3, 4] and summary()["name"] == "n"


@pytest.mark.parametrize("folder", ["lr=1,bs=2", "it's [a] {b}, ${c} \\"])
def test_the_printed_command_resumes_a_folder_of_any_name(run, folder):
    run("train.steps=3", at_step_2, terminate)
    os.rename("run", folder)
    config = stored.load(Path(folder, "resolved.yaml"))
    printed = how_to_resume(replace(config, run=replace(config.run, dir=folder)))
    assert run(command_in(printed)).result == 0 and column("step", folder) == [1, 2, 3]


def test_a_finished_run_says_so_and_is_left_untouched(run):
    run("train.steps=2")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    outcome = run("train.steps=2 optim.lr=0.5")
    assert outcome.result == 0 and "nothing to do" in outcome.said
    assert {path: path.read_bytes() for path in before} == before


def test_a_refused_resume_says_what_changed_and_how_to_go_on(run):
    write_sequences("tokens.npy", 9)
    run("train.steps=4 data.path=tokens.npy", at_step_2, terminate)
    with pytest.raises(InputError, match="model.layers was 2 and is now 4") as refusal:
        ready(compose(["run.dir=run"]))
    assert run(command_in(str(refusal.value))).result == 0
    write_sequences("tokens.npy", 10)
    with pytest.raises(InputError, match="tokens.npy holds other data.*145 tokens and now has 161"):
        run("train.steps=5 data.path=tokens.npy")


def test_a_users_file_among_a_runs_records_is_kept_when_it_resumes(run):
    run("train.steps=1")
    Path("run/report.html").write_text("mine")
    assert run("train.steps=2").result == 0
    assert Path("run/report.html.kept-1").read_text() == "mine"
    assert len(list(Path("run").glob("*.kept-*"))) == 1


def test_a_run_folder_of_the_first_release_resumes_reports_and_exports(run, capsys):
    """Version 0.1.0 wrote this fixture after four steps. Never write it again."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", "run")
    earlier, plan = rows(Path("run")), json.loads(Path("run/plan.json").read_text())
    keys = ["run.dir=run", "train.steps=6", "checkpoint.keep_every=0"]
    outcome = run(["stagewise", "--from", "run", *keys])
    assert outcome.result == 0
    assert [
        line.split()[0]
        for line in outcome.said.splitlines()
        if " is now " in line and line[0] == " "
    ] == [
        "train.steps",
        "checkpoint.keep_every",
    ]
    assert rows(Path("run"))[:4] == earlier and saved() == ["step-4", "step-6"]
    step_s = json.loads(Path("run/plan.json").read_text())["predicted"]["step_s"]
    assert step_s != plan["predicted"]["step_s"]
    assert "Version 0.1.0 wrote it, so the run is planned anew." in outcome.said
    capsys.readouterr()
    assert main(["report", "--json", "run"]) == 0
    assert json.loads(capsys.readouterr().out)["starts"] == [1, 5]
    assert main(["export", "run", "out"]) == 0 and load_file("out/model.safetensors")
