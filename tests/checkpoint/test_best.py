"""`checkpoint.keep_best` and `export --best`."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.stand_in import config_for, truth
from tests.checkpoint.test_background import Rank, held_writer, whole
from tests.checkpoint.test_resume import RUN
from tests.checkpoint.test_store import flip, talking
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe


def evaluating(world, config, losses, held_out):
    rank = Rank(world, config)
    for step, loss in losses.items():
        rank.save(step)
        rank.checkpoints.record_evaluation(step, loss, held_out)
    rank.checkpoints.wait()
    return {}


@pytest.fixture
def run(pool, tmp_path):
    """Saves and evaluates steps with these losses, and gives the steps that are kept."""

    def start(losses, held_out="first", **keys):
        config = config_for(tmp_path / "run", **{"keep": 1, "keep_best": True} | keys)
        start.said = pool(2).run(talking, evaluating, config, losses, held_out)[0]["said"]
        return sorted(int(name.removeprefix("step-")) for name in whole(config))

    return start


def exported_step(tmp_path):
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    export(tmp_path / "run", tmp_path / "out", best=True)
    head = load_file(tmp_path / "out/model.safetensors")["lm_head.weight"]
    param = describe(config_for(tmp_path)).params["head.weight"]
    return next(step for step in range(20) if torch.equal(head, truth(param, "weight", step)))


def test_the_best_outlives_pruning_resuming_and_the_key(run, tmp_path):
    assert run({1: 3.0, 2: 2.0, 3: 2.5, 4: math.nan, 5: None, 6: 2.0}) == [2, 6]
    assert run({7: 2.1, 8: 2.2}) == [2, 8]
    assert run({9: 0.1}, keep_best=False) == [2, 9]
    assert exported_step(tmp_path) == 2
    assert run({10: 1.9, 11: 2.0}) == [10, 11]
    assert exported_step(tmp_path) == 10


def test_other_held_out_data_is_judged_anew(run, tmp_path):
    assert run({1: 1.0, 2: 2.0}) == [1, 2] and "has changed" not in run.said
    assert run({3: 5.0, 4: 6.0}, "second") == [3, 4]
    assert run.said.count("The held-out data has changed") == 1
    assert exported_step(tmp_path) == 3
    assert "renamed to earlier-best-step-1" in run.said
    export(tmp_path / "run/checkpoints/earlier-best-step-1", tmp_path / "earlier")


def evaluating_after_a_resume(world, config):
    rank = Rank(world, config)
    rank.checkpoints.record_evaluation(3, 2.0, "first")
    rank.checkpoints.wait()


def test_an_evaluation_that_is_made_up_leaves_the_last_sound_checkpoint(run, pool, tmp_path):
    assert run({1: 1.0, 2: 2.0, 3: None}, keep=3) == [1, 2, 3]
    config = config_for(tmp_path / "run", keep=1, keep_best=True)
    pool(2).run(evaluating_after_a_resume, config)
    assert sorted(whole(config)) == ["step-1", "step-2", "step-3"]


def killed_before_the_save_ends(world, config, copy):
    rank = Rank(world, config)
    with held_writer() as gate:
        rank.save(3)
        rank.checkpoints.record_evaluation(3, 0.5, "first")
        if world.rank == 0:  # the copy is what a kill would leave now
            shutil.copytree(config.run.dir, copy)
        world.barrier()
        gate.set()
        rank.checkpoints.wait()


def test_a_better_step_whose_save_was_killed_does_not_count(run, pool, tmp_path):
    run({1: 1.0, 2: 2.0})
    config = config_for(tmp_path / "run", keep=1, keep_best=True)
    pool(2).run(killed_before_the_save_ends, config, tmp_path / "killed")
    assert whole(config) == ["step-3"]
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "killed").rename(tmp_path / "run")
    assert exported_step(tmp_path) == 1
    assert run({3: None, 4: 3.0}) == [1, 4]  # the new step 3 does not inherit the lost one's loss


def diverging_after_the_best(world, config):
    rank = Rank(world, config)
    for step, loss in {1: 2.0, 2: 3.0, 3: 1.0}.items():
        rank.save(step, sound_step=step - 1)
        rank.checkpoints.record_evaluation(step, loss, "first")
    rank.checkpoints.mark_diverged(2)


def test_a_best_that_turns_out_diverged_gives_way_to_the_one_before(pool, tmp_path):
    pool(2).run(diverging_after_the_best, config_for(tmp_path / "run", keep=1, keep_best=True))
    assert exported_step(tmp_path) == 1


def test_export_names_a_damaged_best_and_refuses_a_run_without_one(run, tmp_path, capsys):
    run({1: 1.0}, keep_best=False)
    with pytest.raises(InputError, match=r"no best checkpoint.*keep_best=true"):
        exported_step(tmp_path)
    run({2: 1.0, 3: 2.0})
    with pytest.raises(InputError, match="is one checkpoint"):
        export(tmp_path / "run/checkpoints/step-3", tmp_path / "out", best=True)
    flip(tmp_path / "run/checkpoints/step-2/rank-00000.safetensors")
    assert exported_step(tmp_path) == 3 and "step-2 is damaged" in capsys.readouterr().out
    (tmp_path / "run/checkpoints/best.json").write_text('{"format": 1, "losses": []}')
    with pytest.raises(InputError, match=r"best\.json does not list.*or delete it"):
        exported_step(tmp_path)


def test_a_real_run_keeps_the_step_with_its_lowest_held_out_loss(train, tmp_path):
    """Training on one letter makes a held-out text of others less likely with every step."""
    (tmp_path / "train.txt").write_text("a" * 4000)
    (tmp_path / "held.txt").write_text("the quick brown fox jumps over the dog " * 9)
    keys = [f"data.path={tmp_path}/train.txt", f"data.eval_path={tmp_path}/held.txt", "mesh.pp=2"]
    keys += ["train.eval_every=2", "checkpoint.keep=1", "checkpoint.keep_best=true"]
    keys += ["model.tie_embeddings=false", "optim.lr=0.05"]
    train(tmp_path / "run", *RUN, *keys, "train.steps=4")
    train(tmp_path / "run", *RUN, *keys, "train.steps=8")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = {row["step"]: row["eval/loss"] for row in rows if "eval/loss" in row}
    assert min(losses, key=losses.get) == 2
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["best.json", "step-2", "step-8"]
    stored = json.loads((tmp_path / "run/checkpoints/best.json").read_text())
    assert list(stored) == ["format", "held_out", "losses"]
    assert stored["losses"]["step-2"] == pytest.approx(losses[2], rel=1e-5)
