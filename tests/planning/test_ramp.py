"""Plans under train.batch_ramp."""

import pytest

from tests.planning.plans import planned, settled
from tests.report import simulated
from trainer.diagnosis.findings import Diagnosis
from trainer.errors import InputError
from trainer.planning.planner import make_plan, with_batch

SMALL = "model.layers=8 model.hidden=64 data.seq_len=64 partition=analytic mesh.pp=4"


def ramp(*sizes):
    return {"batch_ramp": [[10 * n, size] for n, size in enumerate(sizes, 1)]}


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved"])
def test_fewer_microbatches_give_the_plan_of_that_batch_on_the_same_cuts(schedule):
    overrides = f"{SMALL} schedule={schedule} memory=selective train.micro_batch_size=2"
    config, model = settled(overrides, train={"global_batch_size": 32} | ramp(6))
    plan = make_plan(config, model, {})
    cuts = {"kind": "manual", "cuts": list(plan.cuts)}
    chunks = {"chunks": plan.layout.schedule.chunks}
    direct = planned(overrides, train={"global_batch_size": 6}, partition=cuts, schedule=chunks)
    smaller = with_batch(config, model, plan, 6)
    assert smaller.layout == direct.layout
    assert smaller.predicted.step_s == pytest.approx(direct.predicted.step_s)
    for ours, theirs in zip(smaller.stages, direct.stages, strict=True):
        assert ours.memory_gib == pytest.approx(theirs.memory_gib)
        assert ours.utilization == pytest.approx(theirs.utilization)


@pytest.mark.parametrize("schedule", ["interleaved", "zb_h1", "zb_v"])
def test_every_size_fits_where_the_full_batch_fills_the_budget(schedule):
    overrides = f"{SMALL} schedule={schedule} train.micro_batch_size=1 train.global_batch_size=8"
    budget = 0.95 * max(stage.memory_gib for stage in planned(overrides).stages)
    config, model = settled(overrides, memory={"budget_gib": budget}, train=ramp(1, 5, 7))
    plan = make_plan(config, model, {})
    for count in (1, 5, 7):
        smaller = with_batch(config, model, plan, count)
        assert smaller.fits and smaller.layout.global_batch_size == count
        assert (smaller.cuts, smaller.layout.recompute) == (plan.cuts, plan.layout.recompute)


def test_a_smaller_batch_that_stashes_more_is_counted():
    overrides = f"{SMALL} schedule=interleaved schedule.chunks=2 schedule.microbatches=8"
    plans = [planned(overrides, partition={"kind": "uniform"}, train=t) for t in ({}, ramp(7))]
    assert plans[1].stages[0].memory_gib > 1.1 * plans[0].stages[0].memory_gib


def test_the_mesh_and_the_microbatch_size_divide_every_size():
    overrides = "model=gpt2 hardware=h100 hardware.devices=4 train.global_batch_size=64"
    free, bound = planned(overrides).layout, planned(overrides, train=ramp(6, 20)).layout
    assert free.mesh.dp * free.micro_batch_size > 2
    assert bound.mesh.dp * bound.micro_batch_size <= 2 and bound.global_batch_size == 64


def test_a_size_that_the_given_layout_cannot_divide_is_refused_with_a_ramp_that_works():
    overrides = f"{SMALL} mesh.dp=2 train.micro_batch_size=2"
    with pytest.raises(InputError, match=r"batch of 6, .* = 4\. Use .*=\[\[10,4\],\[20,8\]\]'"):
        planned(overrides, train=ramp(4, 6))
    assert planned(overrides, train=ramp(4, 8)).fits


def test_a_finding_during_a_ramp_keeps_the_full_batch_and_blames_no_bubble():
    fixed = [o for o in simulated.EMULATED if "microbatches" not in o]
    overrides = [*fixed, "train.global_batch_size=32", "train.batch_ramp=[[50,8]]"]
    config, model, plan = simulated.planned(overrides)
    smaller = with_batch(config, model, plan, 8)
    diagnosis, cluster = Diagnosis(config, model, smaller), simulated.Cluster(slow_ranks={3: 2.0})
    for step in range(1, 7):
        diagnosis.observe(cluster.record(model, smaller, step))
    [finding] = diagnosis.findings()
    remedied = simulated.planned([*overrides, *finding.overrides])[2]
    assert finding.kind == "slow_device" and remedied.cuts != plan.cuts
    assert remedied.layout.global_batch_size == 32
