"""What ranks jobs without a `run.objective`, and when their losses do not compare."""

import json
from dataclasses import replace

import pytest

from tests.report.test_command import as_json
from tests.report.test_sweep import logged
from trainer.config import stored
from trainer.config.compose import compose
from trainer.report.sweep import write_sweep

HELD_OUT = "data.eval_path=held.txt"
# The first job is the fastest, the second has the lowest loss, and the third holds out best.
RESULTS = [(9, 3.0, 3.0), (8, 1.0, 2.0), (7, 2.0, 1.0)]
BY_SPEED, BY_LOSS, BY_HELD_OUT = [0, 1, 2], [1, 2, 0], [2, 1, 0]
BY_ACCURACY = BY_LOSS


def jobs(folder, grid, shared=""):
    """Three completed jobs. `grid` is one key with three values."""
    key, values = grid.split("=")
    cells = []
    for n, (value, results) in enumerate(zip(values.split(","), RESULTS, strict=True)):
        speed, loss, held_out = results
        config = compose([*shared.split(), f"{key}={value}"])
        last = {"train/tokens_per_s": speed}
        if config.data.eval_path or config.data.eval_fraction:
            last["eval/loss"] = held_out
            last["eval/accuracy"] = 1 / loss
        cell = logged(folder / str(n), config.run.objective or "", [5, loss], last)
        (cell.folder / "resolved.yaml").write_text(stored.dump(config))
        plan = {"format": 1, "global_batch_size": config.train.global_batch_size}
        (cell.folder / "plan.json").write_text(json.dumps(plan))
        cells.append(replace(cell, overrides=(f"{key}={value}",)))
    return cells


def order(result):
    return [int(job["folder"][-1]) for job in result["jobs"] if job["rank"]]


@pytest.mark.parametrize(
    ("grid", "shared", "expected"),
    [
        ("optim.lr=0.1,0.2,0.3", "", BY_LOSS),
        ("optim=adamw,sgd,muon", HELD_OUT, BY_HELD_OUT),
        ("loss.beta=0.1,0.2,0.3", f"loss=dpo {HELD_OUT}", BY_ACCURACY),
        ("loss=dpo,simpo,reward", HELD_OUT, BY_ACCURACY),
        ("loss.z_weight=0,0.1,0.2", HELD_OUT, BY_HELD_OUT),
        ("checkpoint.init_from=a,b,c", "", BY_LOSS),
        ("data.eval_fraction=0,0.1,0.2", "", BY_LOSS),  # one job has nothing held out
        ("optim.lr=0.1,0.2,0.3", "run.objective=train/tokens_per_s", BY_SPEED),
        ("optim.lr=0.1,0.2,0.3", f"{HELD_OUT} run.objective=train/loss", BY_LOSS),
        ("optim.lr=0.1,0.2,0.3", "run.objective=eval/loss", BY_LOSS),  # which none measured
        ("mesh=single,pp2,pp4", HELD_OUT, BY_SPEED),
        ("schedule.microbatches=auto,4,8", "", BY_SPEED),
        ("train.micro_batch_tokens=64,128,256", "", BY_SPEED),
    ],
)
def test_jobs_are_ranked_by_the_loss_unless_only_their_layout_varies(
    grid, shared, expected, tmp_path, capsys
):
    cells = jobs(tmp_path, grid, shared)
    assert order(as_json(capsys, tmp_path)) == expected  # as runs of their own
    write_sweep(tmp_path, cells)
    assert order(as_json(capsys, tmp_path)) == expected


@pytest.mark.parametrize("objective", [{}, {"objective": ""}], ids=["0.1.0", "0.2.0"])
def test_a_stored_sweep_is_ranked_by_its_loss(objective, tmp_path, capsys):
    cells = [
        {"overrides": cell.overrides, "status": "completed", "folder": cell.folder.name}
        | {"reason": None, **objective}
        for cell in jobs(tmp_path, "optim.lr=0.1,0.2,0.3", HELD_OUT)
    ]
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "cells": cells}))
    result = as_json(capsys, tmp_path)
    assert order(result) == BY_HELD_OUT and result["warnings"] == []
    best = result["jobs"][0]
    assert (best["objective"], best["objective_value"]) == ("eval/loss", 1.0)
    assert "config" not in best
    assert "Ranked by eval/loss, lowest first" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("grid", "shared", "warning"),
    [
        ("data.path=a,b,c", "", "differ in data.path, so each train/loss"),
        ("data.path=a,b,c", "data.eval_fraction=0.1", "differ in data.path, so each eval/loss"),
        ("data.path=a,b,c", HELD_OUT, None),
        ("data.tokenizer=a,b,c", HELD_OUT, "differ in data.tokenizer"),
        ("model.pretrained=a,b,c", HELD_OUT, "same tokenizer"),
        ("model.pretrained=a,b,c", f"{HELD_OUT} data.tokenizer=a", None),
        ("train.seed=1,2,3", "", "differ in train.seed"),
        ("train.seed=1,2,3", HELD_OUT, None),
        ("train.global_batch_size=4,8,16", HELD_OUT, "global batches differ"),
        ("train.global_batch_size=4,8,16", f"{HELD_OUT} train.tokens=9999", None),
    ],
)
def test_losses_that_do_not_compare_are_told(grid, shared, warning, tmp_path, capsys):
    write_sweep(tmp_path, jobs(tmp_path, grid, shared))
    warnings = as_json(capsys, tmp_path)["warnings"]
    assert [warning in said for said in warnings] == [True] if warning else not warnings


def test_a_completed_job_counts_as_completed_though_it_has_no_rank(tmp_path):
    results = {"a": {"eval/loss": 1}, "b": {"eval/loss": 2}, "c": None}
    cells = [logged(tmp_path / name, "eval/loss", [5], last) for name, last in results.items()]
    write_sweep(tmp_path, cells)
    assert "3 of 3 completed, 2 ranked" in (tmp_path / "report.html").read_text()
