"""Plans that slice rows of text."""

import io
import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.planning.plans import changed, planned, settled
from tests.schedule.cases import seeded
from trainer.config.mesh import Mesh
from trainer.errors import InputError
from trainer.planning import planner
from trainer.planning.costs.measured import Measured
from trainer.planning.plan import Plan
from trainer.planning.steps.slices import slice_lengths
from trainer.report.plan import show_plan

LONG = (
    "model.layers=6 model.hidden=256 model.heads=4 model.mlp=704 data.seq_len=2048 mesh.pp=2 "
    "train.global_batch_size=1 partition=analytic schedule=1f1b"
)


def test_one_long_sequence_is_sliced_to_fill_the_stages():
    sliced = planned(LONG)
    whole = planned(f"{LONG} schedule.open_trunks=0")
    lengths = sliced.layout.slices
    assert len(lengths) >= 4 and sum(lengths) == 2048 and lengths[0] > lengths[-1]
    assert sliced.layout.schedule.lead.trunks == len(lengths) - 1
    assert sliced.predicted.step_s < 0.7 * whole.predicted.step_s
    flops = [each.predicted.tflops_per_device * each.predicted.step_s for each in (sliced, whole)]
    assert flops[0] == pytest.approx(flops[1])
    assert "train.micro_batch_size=1" in sliced.runners_up[-1].overrides
    assert "because schedule.open_trunks=0" in whole.limit


@pytest.mark.parametrize(
    "overrides",
    [
        "train.global_batch_size=64",  # it would be no faster
        "mesh.pp=1",
        "train.micro_batch_size=1",
        "schedule.microbatches=1",
        "train.micro_batch_tokens=2048",
    ],
)
def test_rows_stay_whole_unless_slices_pay_and_the_microbatches_are_open(overrides):
    layout = planned(f"{LONG} {overrides}").layout
    assert (layout.slices, layout.schedule.lead.trunks) == ((), 0)


def test_an_emulated_model_is_never_sliced():
    job = "model=emulated mesh.pp=4 data.seq_len=2048 train.global_batch_size=1"
    assert not planned(job).layout.slices
    with pytest.raises(InputError, match="rows cannot be sliced, because it takes only rows"):
        planned(f"{job} train.micro_batch_tokens=512")
    with pytest.raises(InputError, match="schedule.open_trunks=3 needs microbatches that read"):
        planned(f"{job} schedule.open_trunks=3")


def test_slices_make_a_job_fit_and_are_the_way_out_of_fixed_microbatches():
    job = f"{LONG} mesh.pp=4 model.layers=8 train.global_batch_size=64 memory=none"
    whole = planned(job)
    assert not whole.layout.slices
    tight = f"{job} partition=uniform memory.budget_gib={0.6 * whole.stages[0].memory_gib:.3f}"
    assert planned(tight).layout.slices
    fixed = f"{job} train.micro_batch_size=1 memory=recompute data.seq_len=16384 model.mlp=4096"
    fixed += f" memory.budget_gib={0.7 * planned(fixed).stages[0].memory_gib:.3f}"
    with pytest.raises(planner.DoesNotFit) as refusal:
        planned(fixed)
    assert planned(f"{fixed} {' '.join(refusal.value.remedy.overrides)}").layout.slices


@seeded(100)
@given(st.integers(4, 700), st.sampled_from([1, 2, 6]), st.data())
def test_slices_fill_the_row_within_any_limit_and_their_longest_pins_them(units, cp, data):
    config, model = settled(LONG)
    mesh = Mesh(2, cp=cp)
    count = data.draw(st.integers(2, min(units, 40)))
    limit = data.draw(st.integers(-(-units // count) * cp, units * cp))

    def lengths(most):
        keys = {"data": {"seq_len": units * cp}, "train": {"micro_batch_tokens": most}}
        return slice_lengths(changed(config, **keys), model, mesh, count)

    found = lengths(limit)
    assert (len(found), sum(found)) == (count, units * cp)
    assert all(0 < length <= limit and length % cp == 0 for length in found)
    assert lengths(max(found)) == found


@pytest.mark.parametrize(
    "overrides",
    ["", "train.micro_batch_tokens=300 schedule=zb_v", "schedule.open_trunks=2 mesh.tp=2"],
)
def test_the_pins_the_runners_up_and_the_stored_form_give_their_plans(overrides):
    job = f"{LONG} {overrides}"
    plan = planned(job)
    pinned = planned(f"{job} {' '.join(plan.pins)}")
    assert plan.layout.slices and (pinned.layout, pinned.stages) == (plan.layout, plan.stages)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    for other in (row for row in plan.runners_up if row.memory_gib):
        again = planned(f"{job} {' '.join(other.overrides)}")
        assert again.predicted.step_s == pytest.approx(other.step_s, rel=0.03)


@pytest.mark.parametrize(
    "overrides",
    [
        "train.micro_batch_tokens=512 schedule.open_trunks=2",
        "train.micro_batch_tokens=1",
        "train.micro_batch_tokens=512 train.global_batch_size=2 train.micro_batch_size=2",
    ],
)
def test_slices_that_cannot_be_are_refused_with_a_way_out(overrides):
    with pytest.raises(InputError) as refusal:
        planned(f"{LONG} {overrides}")
    way_out = re.search(r"Use (\S+=\d+) ", str(refusal.value))[1]
    assert settled(f"{LONG} {overrides} {way_out}")


def test_a_ramp_a_recut_and_a_runs_times_keep_the_slices(tmp_path):
    job = f"{LONG} train.global_batch_size=2 train.steps=10"
    config, model = settled(job, train={"batch_ramp": [[4, 1]]})
    plan = planner.make_plan(config, model, {})
    slices = plan.layout.slices
    small = planner.with_batch(config, model, plan, 1).layout
    assert (small.slices, small.schedule.microbatches) == (slices, len(slices))
    slower = planner.replan(config, model, plan, slowness=(1, 2))
    assert slower.layout.slices == slices and slower.cuts > plan.cuts

    measured = Measured(plan.unit_costs, (1.0, 1.0), 1 / len(slices), 1, lends=True)
    summary = {"format": 1, "measured": measured.to_json(config, model, plan.layout)}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    again = planned(f"{job} partition=profile partition.from_run={tmp_path}")
    assert again.layout.slices == slices
    assert again.predicted.step_s == pytest.approx(plan.predicted.step_s, rel=1e-3)


def test_the_plan_says_what_is_sliced_and_why_not():
    config, model = settled(f"{LONG} train.micro_batch_tokens=512 train.micro_batch_size=1")
    stream = io.StringIO()
    show_plan(planner.make_plan(config, model, {}), model, stream)
    assert "4 microbatches of 512 tokens (4 slices a sequence)" in stream.getvalue()
    assert "train.micro_batch_tokens=512" in shlex.split(stream.getvalue().splitlines()[-1])
    fixed = planned(f"{LONG} train.micro_batch_size=1")
    assert "Nothing is sliced, because the microbatches are given." in fixed.limit
