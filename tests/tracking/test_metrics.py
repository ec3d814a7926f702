from dataclasses import replace

import pytest

from tests.tracking.runs import MIXTURE, OTHER_S, SimulatedRun
from trainer.diagnosis.uneven import expert_load, expert_tokens
from trainer.runs.history import PARTS
from trainer.schedule.records import ReplicaLoad
from trainer.tracking.metrics import Metrics


def row_of(run, **changes):
    return Metrics(run.config, run.model, run.plan).row(run.record(1, **changes))


def test_equal_stages_measure_the_textbook_bubble(tmp_path):
    row = row_of(SimulatedRun(tmp_path, "schedule.microbatches=16"))
    assert row["pipeline/idle_fraction"] == pytest.approx(3 / 19, abs=2e-3)
    assert row["pipeline/ideal_idle_fraction"] == pytest.approx(3 / 19)
    assert row["pipeline/imbalance"] == pytest.approx(0, abs=1e-6)
    assert [row[f"stage/{n}/peak_stash"] for n in range(4)] == [4, 3, 2, 1]
    assert row["stage/2/predicted_utilization"] == pytest.approx(row["stage/2/utilization"])
    assert row["emulated"] is True
    assert not {"train/mfu", "eval/loss", "train/checkpoint_s"} & row.keys()


def test_a_stage_is_the_mean_of_its_ranks_over_the_longest_span(tmp_path):
    run = SimulatedRun(tmp_path, "mesh.dp=2")
    busy_s = [2, 2, 3, 3, 4, 8, 5, 5]
    ranks = [
        replace(rank, forward_s=s - 1, backward_s=0.5, recompute_s=0.5, tp_s=0.25, wait_s=8 - s)
        for rank, s in zip(run.ranks, busy_s, strict=True)
    ]
    ranks = [replace(rank, span_s=10 - rank.stage, step_s=12) for rank in ranks]
    ranks[1] = replace(ranks[1], peak_bytes=3 * 2**30)
    row = row_of(run, ranks=tuple(ranks))
    assert [row[f"stage/{n}/utilization"] for n in range(4)] == [0.2, 0.3, 0.6, 0.5]
    assert row["stage/2/utilization_max"] == 0.8
    assert row["pipeline/idle_fraction"] == 0.6
    assert row["pipeline/imbalance"] == 6 / 3 - 1
    assert (row["pipeline/slowest_stage"], row["pipeline/slowest_rank"]) == (2, 5)
    assert row["stage/0/peak_memory_gib"] == 3
    assert row["train/tokens_per_s"] == 64 * run.config.data.seq_len / 12


def test_the_parts_add_up_to_the_step(tmp_path):
    row = row_of(SimulatedRun(tmp_path, slow_stage=1))
    assert not [name for name in row if name.endswith(("/cp_s", "/ep_s", "/expert_imbalance"))]
    for n in range(4):
        total_s = sum(row.get(f"stage/{n}/{part}", 0) for part in PARTS)
        assert total_s == pytest.approx(row["train/step_s"], abs=1e-12)
        assert row[f"stage/{n}/other_s"] == pytest.approx(OTHER_S, abs=1e-6)


def test_one_stage_has_no_imbalance(tmp_path):
    row = row_of(SimulatedRun(tmp_path, "mesh.pp=1"))
    assert (row["pipeline/imbalance"], row["stage/0/utilization"]) == (0, 1)


def test_mfu_is_the_plans_at_the_measured_speed(tmp_path):
    run = SimulatedRun(tmp_path)
    step_s = run.ranks[0].step_s
    run.plan = replace(run.plan, predicted=replace(run.plan.predicted, mfu=0.5, step_s=step_s / 2))
    assert row_of(run)["train/mfu"] == pytest.approx(0.25)


def test_reserved_memory_is_logged_only_where_the_device_reserves_any(tmp_path):
    run = SimulatedRun(tmp_path, "mesh.pp=2", "mesh.dp=2")
    assert not [name for name in row_of(run) if "reserved" in name]
    ranks = tuple(replace(rank, reserved_bytes=(rank.rank + 1) * 2**30) for rank in run.ranks)
    row = row_of(run, ranks=ranks)
    assert [row[f"stage/{n}/reserved_memory_gib"] for n in range(2)] == [2, 4]


def test_exchanges_experts_and_documents(tmp_path):
    run = SimulatedRun(tmp_path, *MIXTURE, "mesh.cp=2", "mesh.dp=1")
    rows = [{0: (5, 1), 1: (10, 10)}, {0: (1, 1), 1: (20, 20)}] * 2
    load = ReplicaLoad(microbatch_costs=(1.0, 3.0))
    ranks = tuple(
        replace(rank, cp_s=0.25, ep_s=0.5, expert_rows=own, load=load)
        for rank, own in zip(run.ranks, rows, strict=True)
    )
    row = row_of(run, ranks=ranks)
    assert (row["stage/1/cp_s"], row["stage/1/ep_s"]) == (0.25, 0.5)
    assert sum(row[f"stage/1/{part}"] for part in PARTS) == pytest.approx(row["train/step_s"])
    assert row["stage/1/expert_imbalance"] == pytest.approx((6 + 40) / (4 + 30) - 1)
    assert row["pipeline/microbatch_imbalance"] == 0.5
    assert expert_load(expert_tokens(ranks[:2], run.plan.layout.mesh))[0] == [2.5, 0.5, 0.5, 0.5]
