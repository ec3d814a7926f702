"""When a running job is cut again, on simulated steps."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.report.simulated import EMULATED, Cluster, planned
from tests.report.test_findings import LLAMA
from trainer.diagnosis import remedies
from trainer.diagnosis.recutting import RecutPolicy, patience
from trainer.planning.costs.table import UnitCost
from trainer.runs.recuts import Recut

PIPELINE = [*EMULATED, "model.layers=24", "mesh.dp=1", "partition.rebalance=true"]
SLOW = Cluster(slow_ranks={1: 1.6}, noise=0.01)
HEALTHY = Cluster(noise=0.01)


def follow(run, cluster_at, steps, last_step=1000):
    """Return the re-cuts that are made in so many steps, and the last plan."""
    config, model, plan = run
    policy = RecutPolicy(config, model, plan)
    for step in range(1, steps + 1):
        policy.observe(cluster_at(step).record(model, plan, step))
        if proposal := policy.propose(last_step - step):
            plan = proposal.plan
            policy.moved(policy.recut(step, proposal), plan, plan)
    return policy.recuts, plan


@pytest.mark.parametrize("change", ["mesh.pp=3", "mesh.dp=2", "schedule=zb_v"])
def test_a_slow_device_is_relieved_once_and_the_new_cuts_are_not_blamed(change):
    config, model, _ = run = planned([*PIPELINE, change])
    (recut,), plan = follow(run, lambda step: SLOW, 30)
    assert recut.step <= 10
    assert recut.measured_gain == pytest.approx(recut.promised_gain, abs=0.05)
    (finding,) = SLOW.diagnosis(config, model, plan).findings()
    assert (finding.kind, finding.rank, finding.overrides) == ("slow_device", 1, [])
    assert "The cuts already give its stage less work" in finding.message


def test_the_cuts_go_back_when_the_device_recovers():
    run = planned(PIPELINE)
    (away, back), plan = follow(run, lambda step: SLOW if 30 <= step <= 60 else HEALTHY, 100)
    assert 30 < away.step <= 37 and 60 < back.step <= 68
    assert plan.cuts == run[2].cuts


def test_healthy_runs_are_neither_cut_nor_planned_again(monkeypatch):
    run = planned(PIPELINE)
    monkeypatch.delattr(remedies, "replan")
    for seed in range(20):
        assert follow(run, lambda step, seed=seed: Cluster(seed=seed), 15)[0] == []


def test_cuts_that_cannot_be_improved_are_searched_only_once(monkeypatch):
    run, calls, replan = planned([*PIPELINE, "model.layers=4"]), [], remedies.replan
    monkeypatch.setattr(remedies, "replan", lambda *args: calls.append(1) or replan(*args))
    assert follow(run, lambda step: SLOW, 30)[0] == []
    assert len(calls) == 2  # the present cuts and the best ones


@pytest.mark.parametrize(
    ("cluster_at", "last_step"),
    [
        (lambda step: SLOW, 8),
        (lambda step: SLOW if step in (4, 5) else HEALTHY, 1000),
        (lambda step: replace(SLOW, core_waits=dict.fromkeys(range(4), 0.3)), 1000),
    ],
    ids=["the run ends soon", "it passes", "all ranks wait for a core"],
)
def test_what_would_not_pay_is_left(cluster_at, last_step):
    assert follow(planned(PIPELINE), cluster_at, 8, last_step)[0] == []


def test_a_device_that_flaps_does_not_make_the_cuts_swing():
    recuts, _ = follow(planned(PIPELINE), lambda step: SLOW if step // 8 % 2 else HEALTHY, 160)
    assert 1 <= len(recuts) <= 3
    assert all(b.step - a.step >= 6 for a, b in pairwise(recuts))


def test_patience_doubles_after_a_recut_that_came_soon_or_did_not_deliver():
    def after(*made):
        return patience([Recut(step, (), (), 0.2, gain) for step, gain in made])

    assert [after(), after((7, 0.2)), after((7, 0.01)), after((7, 0.2), (20, 0.2))] == [3, 3, 6, 6]
    assert after((7, 0.01), (20, 0.2)) == 12
    assert after((7, 0.01), (20, 0.2), (500, 0.2)) == 3


@pytest.mark.parametrize("rank", [0, 1])
def test_with_two_stages_and_a_heavy_head_one_recut_finds_the_best_cuts(rank):
    job = [*LLAMA, "model.layers=12", "model.vocab=256000", "mesh.pp=2", "memory=none"]
    config, model, _ = planned(job)

    def profiled(*overrides):
        """With a backward in the head too, no pass of the last stage is like the first's."""
        plan = planned([*job, *overrides])[2]
        half_s = plan.unit_costs[-1].forward_s / 2
        units = (*plan.unit_costs[:-1], UnitCost(half_s, half_s, 0.0))
        return replace(plan, unit_costs=units, costs="profiled")

    def step_s(cut):
        by_hand = profiled("partition=manual", f"partition.cuts=[{cut}]")
        return cluster.record(model, by_hand, 5).ranks[0].step_s

    plan, cluster = profiled(), Cluster(slow_ranks={rank: 1.6}, noise=0)
    assert not cluster.diagnosis(config, model, plan).evidence().speed_known.any()
    (_,), found = follow((config, model, plan), lambda step: cluster, 25)
    assert found.cuts[0] == min((found.cuts[0] + n for n in (-0.5, 0, 0.5)), key=step_s)


@pytest.mark.parametrize(
    ("cut", "dear_kinds"),
    [(0, {"embedding": 0.4}), (0, {"embedding": 3.0}), (8, {"head": 0.5}), (8, {"head": 2.0})],
)
def test_a_stage_without_layers_says_nothing_about_its_devices_speed(cut, dear_kinds):
    job = [*LLAMA, "model.layers=8", "model.vocab=256", "mesh.pp=2", "memory=none"]
    config, model, plan = planned([*job, "partition=manual", f"partition.cuts=[{cut}]"])
    cluster = Cluster(dear_kinds=dear_kinds, noise=0.01)
    recuts, _ = follow((config, model, replace(plan, costs="profiled")), lambda step: cluster, 25)
    assert [recut.cuts for recut in recuts] == [(4,)]
