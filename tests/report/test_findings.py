import json
import shlex
from dataclasses import asdict, replace

import pytest

from tests.report.simulated import EMULATED, Cluster, planned, slow_layers
from trainer.console import wording
from trainer.diagnosis import remedies as findings_remedies
from trainer.diagnosis.findings import Diagnosis

LLAMA = [
    "hardware=h100",
    "model=llama2_7b",
    "data.seq_len=2048",
    "mesh.pp=4",
    "mesh.tp=1",
    "mesh.dp=1",
    "schedule=1f1b",
    "schedule.microbatches=32",
    "partition=analytic",
]
HEAVY_HEAD = [*LLAMA, "model.layers=16", "model.vocab=128000", "partition=uniform"]
FEW = [*EMULATED, "schedule.microbatches=4"]


def the_finding(cluster, overrides, kind):
    """The run's only finding, whose remedy must win what it promises."""
    (finding,) = cluster.findings(overrides)
    assert finding.kind == kind
    assert finding.message.endswith(shlex.join(finding.overrides))
    assert "partition.cuts" not in wording.diagnosis(asdict(finding))
    json.dumps(asdict(finding), allow_nan=False)
    if finding.overrides:
        assert cluster.gain(overrides, finding.overrides) == pytest.approx(finding.gain, rel=1 / 3)
    else:
        assert finding.gain == 0
    return finding


def test_a_healthy_run_gets_no_finding_in_twenty_runs_of_five_steps():
    for run in (planned(EMULATED), planned(LLAMA)):
        for seed in range(20):
            assert Cluster(seed=seed).diagnosis(*run, steps=5).findings() == []


@pytest.mark.parametrize(
    "change",
    [
        *(f"schedule={name}" for name in ("gpipe", "interleaved", "zb_h1", "zb_v")),
        "mesh.pp=1",
        "memory=recompute",
        "hardware.p2p_latency_ms=10",
    ],
)
def test_other_healthy_layouts_get_none(change):
    assert Cluster().findings([*EMULATED, change]) == []


def test_too_few_steps_give_no_verdict():
    diagnosis = Cluster(slow_ranks={3: 2.0}).diagnosis(*planned(EMULATED), steps=3)
    assert (diagnosis.findings(), diagnosis.measured()) == ([], {})


@pytest.mark.parametrize("stage", range(4))
def test_dear_layers_are_blamed_on_the_cuts(stage):
    overrides = [*EMULATED, slow_layers(range(16 * stage, 16 * stage + 16))]
    finding = the_finding(Cluster(noise=0.01), overrides, "imbalanced_stage")
    assert (finding.stage, finding.rank) == (stage, None)
    assert "on all 2 replicas, so the cuts are at fault" in finding.message
    assert "on 8 emulated devices" in finding.message
    assert finding.overrides[::2] == ["partition=manual", "schedule=1f1b"]
    assert " 'partition.cuts=[" in finding.message
    assert 0.05 < finding.gain < finding.cost + 0.01 < 0.15


@pytest.mark.parametrize("schedule", ["interleaved", "zb_h1", "zb_v"])
def test_cuts_come_with_their_schedule_and_chunks(schedule):
    overrides = [*EMULATED, f"schedule={schedule}", slow_layers(range(8), 1.8)]
    finding = the_finding(Cluster(noise=0.01), overrides, "imbalanced_stage")
    assert f"schedule={schedule}" in finding.overrides
    assert ("schedule.chunks=4" in finding.overrides) == (schedule == "interleaved")


@pytest.mark.parametrize(("dp", "rank"), [(2, 0), (2, 5), (2, 7), (1, 0), (1, 2)])
def test_a_slow_rank_is_blamed_on_its_device(dp, rank):
    cluster = Cluster(slow_ranks={rank: 1.2}, noise=0.01)
    finding = the_finding(cluster, [*EMULATED, f"mesh.dp={dp}"], "slow_device")
    assert (finding.stage, finding.rank) == (rank // dp, rank)
    assert f"host node{rank}" in finding.message
    assert finding.overrides


def test_a_slow_rank_is_found_among_tp_peers_that_wait_for_it():
    cluster = Cluster(slow_ranks={5: 1.3}, noise=0.01)
    assert the_finding(cluster, [*LLAMA, "mesh.tp=2"], "slow_device").rank == 5


def test_bad_cuts_and_a_slow_device_are_told_apart_in_one_run():
    found = Cluster(slow_ranks={6: 1.5}).findings([*EMULATED, slow_layers(range(16), 1.25)])
    blamed = {finding.kind: (finding.stage, finding.rank) for finding in found}
    assert blamed == {"imbalanced_stage": (0, None), "slow_device": (3, 6)}


@pytest.mark.parametrize("memory", ["none", "recompute"])
@pytest.mark.parametrize("surprise", [1.0, 1.6])
def test_a_heavy_head_is_not_mistaken_for_a_slow_device(surprise, memory):
    cluster = Cluster(dear_kinds={"head": surprise}, noise=0.01)
    finding = the_finding(cluster, [*HEAVY_HEAD, f"memory={memory}"], "imbalanced_stage")
    assert finding.stage == 3
    assert "so the cuts are at fault" in finding.message


def test_a_stage_with_nothing_to_compare_says_that_the_cause_cannot_be_told():
    overrides = [*HEAVY_HEAD, "model.layers=9", "partition=manual", "partition.cuts=[3,6,9]"]
    finding = the_finding(Cluster(slow_ranks={3: 2.0}), overrides, "imbalanced_stage")
    assert "cannot be told whether the cuts or the device" in finding.message
    assert finding.overrides == []


def test_too_few_microbatches():
    finding = the_finding(Cluster(noise=0), [*FEW, "schedule=zb_v", "mesh.pp=8"], "bubble")
    assert "train.global_batch_size=8" not in finding.overrides
    assert "More microbatches make the batch" in finding.message
    assert the_finding(Cluster(noise=0), FEW, "bubble").cost == pytest.approx(3 / 7, abs=1e-3)


@pytest.mark.parametrize("given", ["train.micro_batch_size=1", "schedule.open_trunks=1"])
def test_the_bubble_is_offered_slices_before_a_larger_batch(given):
    job = "model=llama3_8b model.layers=16 hardware=h100 mesh.pp=4 mesh.dp=1 data.seq_len=8192"
    overrides = f"{job} train.global_batch_size=1 schedule=1f1b memory=none {given}".split()
    finding = the_finding(Cluster(noise=0), overrides, "bubble")
    before, after = (planned([*overrides, *more])[2] for more in ((), finding.overrides))
    assert len(after.layout.slices) > max(1, len(before.layout.slices))
    assert after.layout.global_batch_size == 1


def test_past_the_critical_batch_size_the_bubble_gets_another_schedule():
    finding = the_finding(Cluster(critical_batch_size=20.0), FEW, "bubble")
    assert "batch to 32 sequences, past the critical batch size of 20" in finding.message
    layout = planned([*FEW, *finding.overrides])[2].layout
    assert (layout.global_batch_size, layout.schedule.name != "1f1b") == (8, True)


def test_or_smaller_microbatches():
    overrides = [*LLAMA, "schedule.microbatches=2", "train.micro_batch_size=4", "data.seq_len=1024"]
    finding = the_finding(Cluster(critical_batch_size=10.0), overrides, "bubble")
    assert finding.overrides[:3] == [
        "schedule.microbatches=8",
        "train.micro_batch_size=1",
        "train.global_batch_size=8",
    ]


@pytest.mark.parametrize("boundary", range(3))
def test_a_slow_link(boundary):
    cluster = Cluster(slow_links={(0, boundary, boundary + 1): 0.04}, noise=0.01)
    finding = the_finding(cluster, [*EMULATED, "mesh.dp=1"], "slow_link")
    ends = [f"stage {stage} (host node{stage})" for stage in (boundary, boundary + 1)]
    assert f"between {ends[0]} and {ends[1]} takes 40.0 ms" in finding.message
    assert finding.overrides


def test_between_hosts_only_the_slow_link_is_given_a_lead():
    cluster = Cluster(slow_links={(0, 1, 2): 0.1}, noise=0.01)
    job = [*EMULATED, "mesh.dp=1", "hardware.devices_per_node=1"]
    finding = the_finding(cluster, job, "slow_link")
    assert finding.overrides[0].startswith("hardware.links=[[1,2,")
    layout = planned([*job, *finding.overrides])[2].layout
    assert [link.stages for link in layout.slow_links] == [(1, 2)]
    assert sum(layout.schedule.lead.links)


def test_a_busy_link_is_told_from_a_far_one_and_is_no_finding_once_it_is_planned():
    job = shlex.split(
        "model=llama3_8b model.layers=8 hardware=rtx4090 hardware.devices_per_node=1 mesh.pp=2 "
        "mesh.dp=1 lora.rank=8 data.seq_len=2048 schedule=1f1b train.micro_batch_size=1"
    )
    config, model, plan = planned([*job, "hardware.network_gbit_per_s=400"])
    known = [*job, "hardware.links=[[0,1,1.2,0]]"]
    real = replace(plan, transfer_s=planned(known)[2].transfer_s)
    cluster = Cluster(noise=0.01)
    diagnosis = Diagnosis(config, model, plan)
    for step in range(1, 7):
        diagnosis.observe(cluster.record(model, real, step))
    (finding,) = diagnosis.findings()
    ((_, _, gbit_per_s, _),) = json.loads(finding.overrides[0].removeprefix("hardware.links="))
    assert gbit_per_s == pytest.approx(1.2, rel=0.05)
    assert "slow_link" not in [each.kind for each in cluster.findings(known)]


def test_a_slow_link_in_a_replica_whose_transfers_are_not_timed():
    finding = the_finding(Cluster(slow_links={(1, 1, 2): 0.04}), EMULATED, "slow_link")
    assert "Replica 1" in finding.message
    assert "node1, node3, node5, node7" in finding.message


def test_waiting_for_data_counts_in_bursts_too_but_not_once():
    steady = Cluster(data_s=dict.fromkeys(range(7), 0.456), noise=0)
    finding = the_finding(steady, EMULATED, "data_starved")
    assert (finding.rank, finding.cost) == (7, pytest.approx(0.2))
    the_finding(Cluster(data_s={2: 3.0, 5: 3.0}), EMULATED, "data_starved")
    assert Cluster(data_s={4: 30.0}).findings(EMULATED) == []


def test_memory_near_its_limit():
    overrides = [*LLAMA, "memory=none"]
    cluster = Cluster(peak_share=77 / peak_gib(overrides), noise=0)
    finding = the_finding(cluster, overrides, "memory_pressure")
    assert "peaks at 77.0 GiB" in finding.message
    eased = planned([*overrides, *finding.overrides])
    assert "memory_pressure" not in [f.kind for f in cluster.diagnosis(*eased).findings()]


def test_a_budget_that_the_planner_filled_is_no_pressure_until_it_is_passed():
    overrides = [*LLAMA, "memory.budget_gib=32"]
    assert "full" in planned(overrides)[2].layout.recompute
    for share, pressed in ((1.0, False), (1.1, True)):
        kinds = [finding.kind for finding in Cluster(peak_share=share).findings(overrides)]
        assert ("memory_pressure" in kinds) == pressed


def peak_gib(overrides):
    return max(stage.memory_gib for stage in planned(overrides)[2].stages)


def test_memory_auto_may_come_close_to_its_budget():
    assert Cluster().findings([*LLAMA, f"memory.budget_gib={peak_gib(LLAMA) / 0.97}"]) == []
    full = [*LLAMA, "data.seq_len=8192", "train.micro_batch_size=2"]
    assert set(planned(full)[2].layout.recompute) != {"none"}
    for share, pressed in ((1.04, False), (1.1, True)):
        kinds = [finding.kind for finding in Cluster(peak_share=share).findings(full)]
        assert ("memory_pressure" in kinds) == pressed


def test_large_microbatches_are_split_to_make_room():
    overrides = [*LLAMA, "memory=recompute", "train.micro_batch_size=8", "partition=uniform"]
    overrides.append(f"memory.budget_gib={peak_gib(overrides) * 1.001}")
    cluster = Cluster(peak_share=1.02, noise=0)
    (finding,) = (f for f in cluster.findings(overrides) if f.kind == "memory_pressure")
    assert finding.overrides[0].startswith("schedule.microbatches=")
    assert finding.overrides[2:] == ["train.global_batch_size=256", "schedule=1f1b"]
    eased = cluster.findings([*overrides, *finding.overrides])
    assert "memory_pressure" not in [f.kind for f in eased]


def test_slow_devices_that_are_most_of_a_stage_are_still_blamed():
    cluster = Cluster(slow_ranks={3: 1.3, 4: 1.3}, noise=0.01)
    finding = the_finding(cluster, [*EMULATED, "mesh.dp=3"], "slow_device")
    assert finding.rank in (3, 4)
    assert "1 more of that stage's ranks" in finding.message


def test_one_fast_device_does_not_make_its_peers_slow():
    assert Cluster(slow_ranks={3: 0.8}).findings([*EMULATED, "mesh.dp=3"]) == []


@pytest.mark.parametrize(
    ("dp", "ranks", "hosts"), [(2, (2, 3), "node2, node3"), (1, (0, 1, 2), "node")]
)
def test_even_cuts_are_not_blamed(dp, ranks, hosts):
    cluster = Cluster(slow_ranks=dict.fromkeys(ranks, 1.4), noise=0)
    (finding,) = cluster.findings([*EMULATED, f"mesh.dp={dp}"])
    assert f"more than its units' costs predict, on {hosts}" in finding.message
    assert "at fault" not in finding.message


def test_searched_cuts_are_searched_again_for_more_microbatches():
    overrides = [*HEAVY_HEAD, "partition=analytic", "schedule=zb_v", "schedule.microbatches=2"]
    (finding,) = (f for f in Cluster(noise=0).findings(overrides) if f.kind == "bubble")
    assert finding.overrides[0].startswith("schedule.microbatches=")
    before, free, mended = (
        planned([*overrides, *more])[2] for more in ([], finding.overrides[:3], finding.overrides)
    )
    assert mended.cuts != before.cuts
    assert mended.predicted.step_s == pytest.approx(free.predicted.step_s, rel=0.01)


def test_a_lasting_finding_is_not_planned_again(monkeypatch):
    cluster, (config, model, plan) = Cluster(slow_ranks={2: 1.4}, noise=0.01), planned(EMULATED)
    diagnosis = cluster.diagnosis(config, model, plan)
    (first,) = diagnosis.findings()
    monkeypatch.delattr(findings_remedies, "replan")
    diagnosis.observe(cluster.record(model, plan, 7))
    assert [finding.overrides for finding in diagnosis.findings()] == [first.overrides]


@pytest.mark.parametrize(("before", "after", "pays"), [(1.3, 1.258, True), (1.26, 1.224, False)])
def test_a_kept_remedys_gain_follows_the_cost(before, after, pays):
    overrides = [*EMULATED, "model.layers=16"]
    config, model, plan = planned(overrides)
    diagnosis = Cluster(slow_ranks={2: before}, noise=0).diagnosis(config, model, plan)
    assert diagnosis.findings()[0].overrides
    milder = Cluster(slow_ranks={2: after}, noise=0)
    for step in range(7, 40):
        diagnosis.observe(milder.record(model, plan, step))
    (later,) = diagnosis.findings()
    assert bool(later.overrides) == pays
    assert later.gain == pytest.approx(milder.gain(overrides, later.overrides), abs=0.003)


def test_a_finding_goes_once_its_cause_has():
    config, model, plan = planned([*EMULATED, "mesh.pp=2", "mesh.dp=1", "schedule.microbatches=5"])
    diagnosis = Cluster(slow_ranks={1: 1.4}).diagnosis(config, model, plan)
    assert diagnosis.findings()
    for step in range(7, 20):
        diagnosis.observe(Cluster().record(model, plan, step))
    assert diagnosis.findings() == []
