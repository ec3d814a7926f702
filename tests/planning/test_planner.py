import io
import json
import pickle
import re
import shlex

import pytest

from tests.planning.plans import composed, planned, settled
from trainer.cli import main
from trainer.errors import InputError
from trainer.planning import planner
from trainer.planning.plan import Plan
from trainer.report.plan import show_plan
from trainer.training.preflight import plan_ahead

TIGHT = "experiment=pp4_32layers schedule=auto memory.budget_gib=0.014"


@pytest.mark.parametrize("overrides", ["", "model=emulated mesh=single", "model.vocab=9999", TIGHT])
def test_the_json_rebuilds_the_plan(overrides):
    plan = planned(overrides)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json(), allow_nan=False))) == plan
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert plan.timeline().idle_fraction == pytest.approx(plan.predicted.idle_fraction, abs=1e-9)


def test_a_newer_or_damaged_plan_is_refused():
    stored = planned().to_json()
    with pytest.raises(InputError, match="format 2.*Upgrade"):
        Plan.from_json(stored | {"format": 2})
    with pytest.raises(InputError, match="damaged"):
        Plan.from_json(stored | {"detail": {}})
    with pytest.raises(InputError, match=r"damaged.*predicted\.step_s.*valid number"):
        Plan.from_json(stored | {"predicted": stored["predicted"] | {"step_s": "soon"}})


@pytest.mark.parametrize("overrides", ["model.vocab=9999", "mesh=single", TIGHT])
def test_the_pins_give_the_same_layout(overrides):
    plan = planned(overrides)
    assert planned(" ".join([overrides, *plan.pins])).layout == plan.layout


def test_what_the_user_set_is_kept():
    plan = planned(
        "schedule.chunks=3 train.global_batch_size=24 train.micro_batch_size=3 memory=selective "
        "mesh.dp=2 memory.zero=0"
    )
    layout = plan.layout
    assert (layout.schedule.name, layout.schedule.chunks) == ("interleaved", 3)
    assert (layout.global_batch_size, layout.micro_batch_size, layout.zero) == (24, 3, 0)
    assert set(layout.recompute[1:-1]) == {"selective"}
    assert planned("partition.cuts=[0,1.5,4]").cuts == (0, 1.5, 4)


def test_the_plan_names_runners_up_and_its_limit():
    plan = planned("model=emulated mesh.pp=4")
    assert plan.limit == "The step loses 3.0% to the bubble."
    verdicts = {other.overrides[0]: other.verdict for other in plan.runners_up}
    assert verdicts["schedule=1f1b"] == "15.2% slower: the bubble"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mesh.pp=11", "needs 11 units.*gives 10. Use mesh.pp=10"),
        ("mesh.pp=6 schedule=zb_v", "needs 12 units.*Use mesh.pp=5"),
        ("schedule=1f1b schedule.chunks=2", "schedule.chunks=2 does not go with"),
        ("mesh.tp=3", "does not divide model.heads=4. Use mesh.tp=1, 2 or 4"),
        ("model.heads=12 model.kv_heads=6 mesh.tp=4", "model.kv_heads=6. Use mesh.tp=1, 2, 3, 6"),
        ("mesh.tp=2 data.seq_len=33", "data.seq_len=34 or mesh.sequence_parallel=false"),
        ("schedule=1f1b partition.cuts=[1,2]", r"needs 1. Use cuts such as partition.cuts=\[2\]"),
        ("partition.cuts=[1.25]", "multiples of 0.5"),
        ("partition.cuts=[5]", "from 0 to model.layers=4"),
        ("mesh.pp=3 partition.cuts=[2,2]", "leaves a chunk empty"),
        ("model=emulated partition.cuts=[1.5]", "multiples of 1 "),
        ("hardware=h100 hardware.devices=8 mesh.pp=3", "does not fill hardware.devices=8"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settled(overrides)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ("experiment=pp4_32layers memory=none memory.budget_gib=0.014", "memory=auto"),
        ("train.micro_batch_size=8 memory.budget_gib=0.007", "train.micro_batch_size=1 "),
        ("mesh.dp=8 memory.zero=0 data.seq_len=8 memory.budget_gib=0.003", "memory.zero=1"),
        ("partition.cuts=[4] memory.budget_gib=0.007", "partition=profile"),
        ("model=llama3_8b hardware=h100 mesh.pp=1 mesh.dp=8 memory.budget_gib=40", "mesh.pp="),
        ("model=llama3_70b hardware=h100 hardware.devices=8", "hardware.devices=24"),
    ],
)
def test_when_nothing_fits_the_remedy_does(overrides, remedy):
    with pytest.raises(planner.DoesNotFit, match=r"stage \d+ needs .* too much") as refusal:
        settled(overrides)
    change = str(refusal.value).partition("that fits: ")[2].splitlines()[0]
    assert change.startswith(remedy) or remedy in change
    config, _ = settled(f"{overrides} {change}")
    assert config.train.global_batch_size == refusal.value.plan.layout.global_batch_size


def test_the_remedy_is_a_fast_mesh_and_not_the_first_that_fits():
    with pytest.raises(planner.DoesNotFit, match="mesh.tp=[48] mesh.dp=1 hardware.devices=24"):
        settled("model=llama3_70b hardware=h100 mesh.pp=4")


def test_a_starved_pipeline_names_the_batch_that_fills_it():
    overrides = "model=emulated mesh.pp=4 mesh.dp=2 schedule=1f1b train.global_batch_size="
    advice = "train.global_batch_size=2 leaves each pipeline 1 microbatch; 32 would fill it"
    assert advice in planned(f"{overrides}2").limit
    assert planned(f"{overrides}32").limit == "The step loses 15.8% to the bubble."


@pytest.mark.parametrize(("steps", "shown"), [(7, 7), (None, 1000)])
def test_device_hours_come_with_their_steps(steps, shown):
    config, model = settled(
        "model=llama2_7b hardware=h100 mesh.pp=4 schedule=1f1b partition=analytic",
        train={"steps": steps, "epochs": None if steps else 1},
        data={"path": "absent.jsonl"},
    )
    plan, out = planner.make_plan(config, model, {}), io.StringIO()
    show_plan(plan, model, out)
    said = re.search(r"run of (\S+) steps .* and (\S+) device-hours", out.getvalue())
    assert said[1] == f"{shown:,}"
    assert float(said[2]) == pytest.approx(shown * plan.predicted.step_s * 8 / 3600, rel=0.03)


def test_the_command_shows_the_smallest_plan_and_exits_2(capsys):
    assert main(["plan", "--json", "hardware=cpu", "memory.budget_gib=1e-7"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)["fits"] is False
    assert "Nothing fits" in err


def test_the_remedy_after_running_out_needs_less():
    overrides = "experiment=pp4_32layers memory=none"
    config, model = settled(overrides)
    plan = planner.make_plan(config, model, {})
    change = shlex.split(planner.memory_remedy(config, model, plan, 0).partition(": ")[2])
    smaller = planned(" ".join([overrides, *change]))
    assert smaller.stages[0].memory_gib < 0.81 * plan.stages[0].memory_gib


def test_only_sizes_that_fit_are_profiled():
    assert planner.micro_batch_sizes(*settled()) == [1, 2, 4, 8]
    assert planner.micro_batch_sizes(*settled("memory=none memory.budget_gib=0.011")) == [1, 2]
    assert planner.micro_batch_sizes(*settled("schedule.microbatches=4")) == [1]


@pytest.mark.parametrize(
    ("overrides", "mesh"),
    [
        ("", (2, 1, 1)),
        ("mesh.pp=4", (4, 1, 1)),
        ("hardware.devices=1", (1, 1, 1)),
        ("hardware.devices=8", (2, 1, 4)),
        ("hardware.devices=8 mesh.tp=2 mesh.dp=1", (4, 2, 1)),
        ("hardware=h100 hardware.devices=16 mesh.pp=4", (4, 1, 4)),
        ("hardware=h100 mesh=pp4_tp2_dp8", (4, 2, 8)),
    ],
)
def test_what_an_open_mesh_becomes(overrides, mesh):
    found = settled(overrides)[0].mesh
    assert (found.pp, found.tp, found.dp) == mesh


def test_meshes_are_ranked():
    overrides = "model=llama2_7b model.layers=8 hardware=h100 hardware.devices=8 partition=analytic"
    plan, _ = plan_ahead(composed(overrides))
    steps_s = [row.step_s for row in plan.meshes]
    assert len(steps_s) > 3 and steps_s == sorted(steps_s)
    assert plan.meshes[0].overrides[:3] == plan.pins[:3]
    for row in plan.meshes[1:4]:
        other = planned(" ".join([overrides, *row.overrides[:3]]))
        assert plan.predicted.step_s <= 1.01 * other.predicted.step_s


def test_the_chosen_row_and_the_runners_up_agree_with_the_plan():
    overrides = "model=llama2_7b hardware=h100 memory.budget_gib=40 partition=analytic"
    plan, _ = plan_ahead(composed(overrides))
    chosen = (plan.predicted.step_s, max(stage.memory_gib for stage in plan.stages))
    assert (plan.meshes[0].step_s, plan.meshes[0].memory_gib) == chosen
    (row,) = (row for row in plan.runners_up if "schedule=gpipe" in row.overrides)
    assert row.overrides[:3] == plan.pins[:3]
    again = planned(" ".join([overrides, *row.overrides]))
    assert again.predicted.step_s == pytest.approx(row.step_s, rel=0.02)


def test_tp_across_nodes_gets_a_warning():
    overrides = "hardware=h100 mesh.pp=1 mesh.dp=2 mesh.tp=4 hardware.devices_per_node="
    assert planned(f"{overrides}4").warnings == ()
    assert "crosses nodes of 2" in planned(f"{overrides}2").warnings[0]
