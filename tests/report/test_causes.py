"""Findings about stages that no cut helps, overruns, documents, experts and unlike devices."""

from dataclasses import replace
from statistics import fmean

import pytest

from tests.report.simulated import EMULATED, Cluster, planned, slow_layers
from tests.report.test_findings import LLAMA, the_finding
from trainer.diagnosis.findings import Diagnosis
from trainer.planning.costs.documents import uneven_span_s
from trainer.schedule.graph import Graph
from trainer.schedule.records import ReplicaLoad
from trainer.tracking.metrics import Metrics

MIXTURE = [*LLAMA, "model=mixtral_8x7b", "model.layers=4", "mesh.pp=2", "mesh.dp=2", "mesh.ep=2"]


def findings_of(run, change):
    """`change` alters the record of each healthy step."""
    diagnosis = Diagnosis(*run)
    for step in range(1, 7):
        diagnosis.observe(change(Cluster(noise=0).record(*run[1:], step)))
    return diagnosis.findings()


def with_more_work(rank, factor, **changes):
    work_s = {key: time * factor for key, time in rank.work_s.items()}
    times = {"forward_s": rank.forward_s * factor, "backward_s": rank.backward_s * factor}
    return replace(rank, work_s=work_s, **times, **changes)


@pytest.mark.parametrize("factor", [1.1, 1.2, 12])
def test_a_slow_stage_is_named_with_the_summarys_figure_when_no_cut_helps(factor):
    layers = [1, 1, 1, 1, 1, 2 * factor - 1, 1, 1] if factor < 2 else [1, 1, factor, 1]
    overrides = [*EMULATED, "mesh.dp=1", "schedule.microbatches=16"]
    overrides += [f"model.layers={len(layers)}", f"model.layer_factors={layers}"]
    finding = the_finding(Cluster(noise=0), overrides, "imbalanced_stage")
    run = planned(overrides)
    imbalance = Metrics(*run).row(Cluster(noise=0).record(*run[1:], 5))["pipeline/imbalance"]
    assert imbalance == pytest.approx(factor - 1)
    assert f"Stage 2 works {imbalance:.0%} longer than the others" in finding.message
    assert "No cut helps" in finding.message and "at fault" not in finding.message


def test_no_finding_promises_more_than_it_costs_when_one_remedy_mends_two():
    found = Cluster(slow_ranks={6: 1.5}).findings([*EMULATED, slow_layers(range(16), 1.25)])
    assert len(found) == 2
    assert all(0 < finding.gain <= finding.cost for finding in found)


@pytest.mark.parametrize(
    ("cluster", "part"),
    [
        (Cluster(slow_ranks=dict.fromkeys(range(8), 2.0)), "the forward and backward work"),
        (Cluster(optimizer_s=1.824), "the optimizer's update"),
    ],
)
def test_an_evenly_slow_run_is_told_which_part_grew(cluster, part):
    finding = the_finding(replace(cluster, noise=0), EMULATED, "slower_than_planned")
    assert f"What grew most is {part}, from" in finding.message
    assert (finding.stage, finding.rank, finding.cost) == (None, None, pytest.approx(0.5))


def test_where_all_ranks_wait_for_a_core_nothing_else_is_blamed():
    faults = Cluster(slow_ranks={3: 1.5}, slow_links={(0, 1, 2): 0.04})
    assert {f.kind for f in faults.findings(EMULATED)} == {"slow_device", "slow_link"}
    crowded = replace(faults, core_waits=dict.fromkeys(range(8), 0.3))
    finding = the_finding(crowded, EMULATED, "slower_than_planned")
    assert "Ranks 0, 1, 2, 3, … wait for a core" in finding.message
    assert (finding.stage, finding.rank, finding.overrides) == (None, None, [])


def test_where_one_rank_waits_for_a_core_new_cuts_are_still_offered():
    cluster = Cluster(slow_ranks={3: 1.5}, core_waits={3: 0.3}, noise=0.01)
    finding = the_finding(cluster, EMULATED, "slower_than_planned")
    assert "Rank 3 waits for a core on node3" in finding.message
    assert "partition=manual" in finding.overrides


@pytest.mark.parametrize(("gain", "overrides"), [(0.1, ["schedule.balance=true"]), (0.0, [])])
def test_long_documents_are_not_blamed_on_the_replica_that_got_them(gain, overrides):
    run = planned(EMULATED)
    costs = [(0.8,) * 16, (0.8, 1.6) * 8]
    spans_s = [uneven_span_s(Graph(run[2].layout.schedule), run[2], own) for own in costs]

    def change(record):
        ranks = tuple(
            with_more_work(
                rank, fmean(costs[n]), span_s=spans_s[n], step_s=spans_s[1],
                load=None if rank.stage else ReplicaLoad(microbatch_costs=costs[n]),
            )
            for rank in record.ranks
            for n in [rank.rank % 2]
        )  # fmt: skip
        return replace(record, ranks=ranks, dealing_gain=gain)

    (finding,) = findings_of(run, change)
    assert (finding.kind, finding.overrides) == ("uneven_microbatches", overrides)
    assert "takes 60% longer than the mean one" in finding.message
    assert finding.cost == pytest.approx(1 - run[2].predicted.span_s / spans_s[1], abs=1e-3)


@pytest.mark.parametrize(("rows", "kind"), [(150, "uneven_experts"), (100, "slow_device")])
def test_a_busy_expert_is_told_from_a_slow_device(rows, kind):
    def change(rank):
        own = {2: rows, 3: 200 - rows}.get(rank.rank, 100)
        slow = 1.5 if rows == 100 and rank.rank == 2 else 1
        experts_s, other_s = slow * 0.6 * rank.busy_s * own / 100, slow * 0.4 * rank.busy_s
        factor = (experts_s + other_s) / rank.busy_s
        return with_more_work(rank, factor, experts_s=experts_s, expert_rows={0: (own, 0)})

    run = planned(MIXTURE)
    (finding,) = findings_of(run, lambda step: replace(step, ranks=tuple(map(change, step.ranks))))
    assert (finding.kind, finding.stage) == (kind, 1)
    assert ("gets 50% more tokens than the mean" in finding.message) == (rows == 150)


def test_a_slower_kind_of_gpu_is_not_blamed_but_is_measured():
    overrides = [*LLAMA[1:], "model.layers=16", "mesh.pp=2", "hardware.stages=[h100,a100_80g]"]
    run = planned(overrides)
    rated = run[2].rated
    assert rated[1] > 1.5 * rated[0]
    diagnosis = Cluster(noise=0.01).diagnosis(*run)
    assert diagnosis.findings() == []
    assert diagnosis.measured()["slowness"] == pytest.approx(rated)
    found = Cluster(slow_ranks={0: 1.5}, noise=0.01).findings(overrides)
    assert [finding.stage for finding in found] == [0]


def test_a_short_wait_for_a_core_is_taken_out_of_a_ranks_work():
    cluster = Cluster(slow_ranks={2: 1.2}, noise=0)
    job = ["hardware=cpu", "model.layers=16", "model.hidden=256", *LLAMA[3:]]
    assert [finding.kind for finding in cluster.findings(job)] == ["slow_device"]
    assert replace(cluster, core_waits={2: 0.15}).findings(job) == []


@pytest.mark.parametrize("share", [0.15, 0.3])
def test_a_wait_for_a_core_that_does_not_hold_up_the_gpu_is_no_finding(share):
    assert Cluster(core_waits={2: share}, noise=0).findings([*LLAMA, "mesh.dp=2"]) == []


def test_a_wait_for_a_core_that_holds_up_the_gpu_costs_no_more_than_the_overrun():
    cluster, run = Cluster(slow_ranks={2: 1.6}, core_waits={2: 0.5}, noise=0), planned(LLAMA)
    (finding,) = cluster.diagnosis(*run).findings()
    assert "Rank 2 waits for a core" in finding.message
    step_s = cluster.record(*run[1:], 5).ranks[0].step_s
    assert finding.cost == pytest.approx(1 - run[2].predicted.step_s / step_s, abs=1e-3)
