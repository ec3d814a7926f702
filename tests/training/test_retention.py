"""What a run keeps is deleted only when the user asks, and time alone also makes it save."""

import itertools
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.checkpoint.stand_in import config_for, job
from tests.training.runs import saved, write_sequences
from trainer.checkpoint.manifest import open_checkpoint
from trainer.config import stored
from trainer.export import command as exporting
from trainer.export.draft import drafting

EVERY_STEP = "checkpoint.every=1"


def steps(folder="run"):
    return sorted(int(name[5:]) for name in saved(folder) if name.startswith("step-"))


def test_a_resume_keeps_as_many_as_before_until_the_user_lowers_the_key(run):
    run(f"{EVERY_STEP} train.steps=4 checkpoint.keep=6")
    said = run(f"{EVERY_STEP} train.steps=5").said
    assert steps() == [1, 2, 3, 4, 5] and "checkpoint.keep" not in said
    Path("run/resolved.yaml").write_text("")  # as after a host's crash
    run(f"{EVERY_STEP} train.steps=7")
    assert steps() == [2, 3, 4, 5, 6, 7]
    run(f"{EVERY_STEP} train.steps=8 checkpoint.keep=2")
    assert steps() == [7, 8]


def test_the_settings_of_another_run_do_not_lower_what_this_one_keeps(run):
    run(f"{EVERY_STEP} train.steps=4 checkpoint.keep=3")
    branch = ["stagewise", "--from", "run", "run.name=branch"]
    run([*branch, "checkpoint.keep=5"])
    run([*branch, "train.steps=5"])
    assert steps("outputs/branch") == [1, 2, 3, 4, 5]
    run(["stagewise", "--from", "run", "run.dir=copy"])
    assert steps("copy") == [2, 3, 4]


def test_a_run_that_goes_on_in_another_folder_keeps_milestones_and_its_best(run):
    write_sequences("held.npy", 4)
    common = "data.eval_path=held.npy train.eval_every=2"
    keys = "checkpoint.keep=1 checkpoint.keep_every=3 checkpoint.keep_best=true"
    run(f"{common} {keys} train.steps=2")
    run(f"{common} train.steps=7 checkpoint.resume=run run.dir=on")
    assert {3, 6, 7} <= set(steps("on")) and "best.json" in saved("on")
    assert run("train.steps=3").result == 0  # with nothing held out, there is no best to choose
    assert steps() == [2, 3]


def test_a_released_run_keeps_what_it_had_kept(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", "run")
    config = Path("run/resolved.yaml")
    then = stored.load(config).checkpoint
    text = config.read_text()
    config.write_text(text.replace(f"keep: {then.keep}\n", "keep: 4\n"))
    Path("template.yaml").write_text(text)
    keys = ["run.dir=run", "train.steps=7", EVERY_STEP, "checkpoint.keep_every=0"]
    run(["stagewise", "--from", "template.yaml", *keys])
    assert steps() == [4, 5, 6, 7]


def test_a_milestone_that_a_later_start_named_stays_one(pool, tmp_path):
    pool(1).run(job, config_for(tmp_path, keep=1), [4])
    pool(1).run(job, config_for(tmp_path, keep=1, keep_every=4), [5])
    pool(1).run(job, config_for(tmp_path, keep=1, keep_every=0), [6, 7])
    pool(1).run(job, config_for(tmp_path, keep=1, keep_every=0), [9])
    assert steps(tmp_path) == [4, 9]


def manifests_opened(world, config, saves):
    with patch("trainer.checkpoint.retention.open_checkpoint", wraps=open_checkpoint) as opening:
        job(world, config, range(1, saves + 1))
    return opening.call_count


@pytest.mark.parametrize(("keys", "kept"), [({"keep_every": 2}, 21), ({"keep": 30}, 30)])
def test_a_save_opens_few_manifests_however_many_are_kept(pool, tmp_path, keys, kept):
    (opened,) = pool(1).run(manifests_opened, config_for(tmp_path, **keys), 40)
    assert len(steps(tmp_path)) == kept and opened <= 3 * 40


def test_a_live_run_leaves_the_checkpoint_that_is_being_exported(run):
    common = f"{EVERY_STEP} checkpoint.keep=1"
    run(f"{common} train.steps=1")

    def after_more_saves(out):
        run(f"{common} train.steps=3")
        return drafting(out)

    with patch.object(exporting, "drafting", after_more_saves):
        exporting.export(Path("run"), Path("out"))
    assert steps() == [1, 3]
    run(f"{common} train.steps=4")
    assert steps() == [4]


def with_a_clock(stack, world, minutes_by_rank):
    """Each step takes so many minutes by the clock of each rank."""
    from trainer.engine.engine import Engine

    clock = stack.enter_context(patch("trainer.training.saving.time"))
    clock.perf_counter.return_value = 0.0
    clock.monotonic.return_value = 0.0
    real = Engine.train_batch
    taken = itertools.count(1)

    def train_batch(*args):
        clock.monotonic.return_value = 60.0 * minutes_by_rank[world.rank] * next(taken)
        return real(*args)

    stack.enter_context(patch.object(Engine, "train_batch", train_batch))


@pytest.mark.parametrize(
    ("keys", "minutes", "expected"),
    [
        ("", [11], [3, 6, 7]),
        ("checkpoint.every=5 checkpoint.every_minutes=20", [11], [2, 4, 5, 7]),
        ("checkpoint.every_minutes=0", [99], [7]),
        ("mesh.pp=2", [1, 16], [2, 4, 6, 7]),
    ],
)
def test_all_ranks_save_when_the_time_has_passed_on_any(run, keys, minutes, expected):
    assert run(f"train.steps=7 checkpoint.keep=9 {keys}", with_a_clock, minutes).result == 0
    assert steps() == expected
