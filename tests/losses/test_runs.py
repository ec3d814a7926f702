"""Whole runs under each loss: their metrics, resuming, rounds of rollouts and divergence."""

import json
import math
import os
import re
from pathlib import Path

import pytest

from tests.losses import jobs
from tests.losses.jobs import OWN, TINY
from tests.training.runs import column, saved, summary
from tests.training.test_evaluation import evaluate  # noqa: F401
from trainer.errors import InputError
from trainer.export.command import export
from trainer.runs.history import loss_metrics

PAIR_METRICS = {"accuracy", "chosen_reward", "rejected_reward", "cross_entropy"}
PAIRS = "data.path=pairs.jsonl data.eval_path=held.jsonl"
ROLLOUTS = "data.path=rollouts.jsonl data.eval_path=held_rollouts.jsonl"
GRPO = f"{TINY} loss=grpo data.path=rollouts.jsonl"


@pytest.fixture(autouse=True)
def _records(_own_folder):
    jobs.pairs()
    jobs.pairs("held.jsonl", 5)
    jobs.rollouts()
    jobs.rollouts("held_rollouts.jsonl", 5)


def _killed_after_step_3(stack, world):
    calls = iter(range(1, 100))
    return lambda: next(calls) == 3 and os._exit(9)


@pytest.mark.parametrize(
    ("job", "mesh", "metrics"),
    [
        (f"loss=simpo {PAIRS}", "mesh.cp=2", PAIR_METRICS),
        (f"loss=grpo {ROLLOUTS}", "mesh.dp=2", {"clip_fraction", "cross_entropy"}),
        (f"{OWN}.weighted loss.columns=[trust] {ROLLOUTS}", "mesh.pp=2", {"documents", "second"}),
    ],
    ids=["simpo", "grpo", "custom"],
)
def test_a_killed_run_has_the_same_metrics_on_another_mesh(run, evaluate, job, mesh, metrics):  # noqa: F811
    job = f"{TINY} {job} train.steps=4 checkpoint.every=2 checkpoint.background=false"
    job += " optim=sgd optim.lr=0.05 train.eval_at_start=true checkpoint.keep_best=true"
    assert run(f"{job} run.dir=whole schedule.microbatches=1").result == 0
    with pytest.raises(AssertionError, match="Its process ended"):
        run(job, _killed_after_step_3)
    assert saved() == ["step-2"]
    assert run(f"{job} {mesh} schedule.microbatches=3").result == 0

    whole = summary("whole")
    assert set(loss_metrics(whole, "train/")) == set(loss_metrics(whole, "eval/")) == metrics
    evaluated = evaluate("run mesh.tp=2")
    page = Path("run/report.html").read_text()
    for name in ("loss", *metrics):
        wanted = column(f"train/{name}", "whole")
        assert column(f"train/{name}") == pytest.approx(wanted, rel=1e-4, abs=1e-6)
        assert whole[f"train/{name}"] == wanted[-1]
        for found in (summary(), evaluated):
            assert found[f"eval/{name}"] == pytest.approx(whole[f"eval/{name}"], rel=1e-4, abs=1e-6)
        assert f"eval/start_{name}" in whole and column(f"eval/{name}")[0] is None
        assert f"<h2>{name.replace('_', ' ').capitalize()}</h2>" in page


def test_simpo_written_as_a_custom_loss_trains_alike(run):
    job = f"{TINY} data.path=pairs.jsonl train.steps=3 optim=sgd optim.lr=0.1"
    run(f"{job} loss=simpo run.dir=ours")
    run(f"{job} {OWN}.simpo loss.args={{beta:2,margin:0.5}} partition=profile")
    for name in ("train/loss", "train/accuracy", "train/grad_norm"):
        assert column(name) == pytest.approx(column(name, "ours"), rel=1e-5)


def test_a_custom_metric_is_the_mean_over_the_examples_that_give_it(run):
    jobs.rollouts(count=4, rewards=[[0, 1, 2], [5]])
    run(f"{TINY} {OWN}.weighted loss.columns=[trust] data.path=rollouts.jsonl train.steps=1")
    assert column("train/documents") == [2]
    assert column("train/second") == pytest.approx([-math.log(256)], rel=0.05)


def test_each_round_of_rollouts_goes_on_with_the_run(run, llama):
    job = f"model.pretrained={llama} loss=grpo data.path=rollouts.jsonl checkpoint.new_data=true"
    for rewards in ([[0, 1]], [[1, 1]], [[1, 0, 2]]):
        jobs.rollouts(count=8, logprobs=False, rewards=rewards)
        assert run(f"{job} mesh.pp=2").result == 0
    export(Path("run"), Path("policy"))
    assert column("train/lr") == [1e-6] * 6
    # A rollout whose advantage is 0 is not computed.
    assert [bool(norm) for norm in column("train/grad_norm")] == [1, 1, 0, 0, 1, 1]
    assert column("train/trained_tokens")[2:4] == column("train/loss")[2:4] == [0, 0]
    assert column("train/clip_fraction") == [0] * 6


def test_rollouts_that_cannot_tell_checkpoints_apart_keep_no_best(capsys):
    jobs.rollouts("held_rollouts.jsonl", logprobs=False)
    with pytest.raises(InputError, match="no 'logprobs', so eval/loss is a constant"):
        jobs.settled(f"{TINY} loss=grpo {ROLLOUTS} checkpoint.keep_best=true")
    jobs.settled(f"{TINY} loss=grpo {ROLLOUTS}")
    assert "eval/loss is a constant" in capsys.readouterr().err


def test_losses_under_another_beta_do_not_compete_for_the_best(run):
    job = f"{TINY} loss=simpo {PAIRS} checkpoint.keep_best=true train.eval_every=1"

    def competing(overrides):
        run(f"{job} {overrides}")
        return sorted(json.loads(Path("run/checkpoints/best.json").read_text())["losses"])

    competing("train.steps=1")
    assert competing("train.steps=2") == ["step-1", "step-2"]
    assert competing("train.steps=3 loss.beta=9") == ["step-3"]


@pytest.mark.parametrize("job", [GRPO, f"{TINY} loss=simpo data.path=pairs.jsonl"])
def test_a_wrecked_model_has_diverged_whatever_its_loss_shows(run, job):
    jobs.rollouts(logprobs=False)
    assert "The run has diverged" in run(f"{job} train.steps=4 optim.lr=30").result
    assert abs(column("train/loss")[-1]) < 1


@pytest.mark.parametrize(
    ("function", "told"),
    [
        ("returning loss.args={what:vector}", r"Tensor of shape \[\d+\] for the loss, not one"),
        ("returning loss.args={what:nothing}", "a NoneType for the loss"),
        ("returning loss.args={what:taken}", "a metric called 'lr'"),
        ("missing_column", r"2 documents and the columns \[\]. KeyError at .*own.py, line \d+"),
    ],
)
def test_a_custom_loss_that_fails_is_told_where(run, function, told):
    assert re.search(told, run(f"{TINY} data.path=pairs.jsonl {OWN}.{function}").result)
