"""Orders with a lead, and for microbatches that read earlier ones."""

import json
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.report.simulated import EMULATED, planned
from tests.schedule.cases import costed, forest, seeded
from tests.schedule.leads import with_lead
from trainer.engine.programs import Programs
from trainer.planning.plan import Plan
from trainer.report.drawing import draw
from trainer.runs.trace import from_trace, to_trace
from trainer.schedule.actions import Action, ChunkCost, Lead, ScheduleError
from trainer.schedule.checker import check
from trainer.schedule.graph import Graph
from trainer.schedule.posting import posted_late
from trainer.schedule.registry import NAMES, build, resized
from trainer.schedule.simulator import peak_stash, simulate
from trainer.schedule.transfers import programs
from trainer.schedule.trunks import backward_order, for_parents, renumbered, slice_parents


@seeded(200)
@given(costed(stages=6, microbatches=20, leads=True), st.randoms(use_true_random=True))
def test_every_order_runs_every_forest_within_its_lead_under_blocking_transfers(case, random):
    schedule = case[0]
    early = programs(*case)
    check(schedule, early)
    plain = resized(schedule, schedule.microbatches)
    assert all(a <= b for a, b in zip(peak_stash(schedule), peak_stash(plain), strict=True))
    for own in (early, posted_late(early, simulate(*case))):
        parents = forest(random, schedule.microbatches, schedule.lead.trunks)
        order = backward_order(parents, schedule.lead.trunks)
        check(for_parents(schedule, parents), [renumbered(program, order) for program in own])


def test_backwards_run_in_post_order():
    schedule = for_parents(build("1f1b", 1, 6, lead=Lead(2)), (-1, 0, 1, 1, 0, -1))
    words = [f"{kind}{n}" for kind, _, n in schedule.actions[0]]
    assert " ".join(words) == "F0 F1 F2 B2 F3 B3 F4 B1 F5 B4 B0 B5"


@pytest.mark.parametrize("name", NAMES)
def test_a_trunks_backward_that_runs_too_early_is_caught(name):
    parents = (-1, 0, 0, -1, 3, 3)
    schedule = build(name, 2, 6, lead=Lead(1))
    good = for_parents(schedule, parents)
    check(good, programs(good))
    # Trunk 0 changes places with its second descendant, which breaks no other rule.
    swap = {0: 2, 2: 0}
    hasty = tuple(
        tuple(a if a.kind == "F" else a._replace(microbatch=swap.get(a[2], a[2])) for a in order)
        for order in good.actions
    )
    bad = replace(good, actions=hasty)
    check(replace(bad, parents=(-1,) * 6), programs(bad))
    fault = "microbatch 0 comes before that of its descendant 2"
    with pytest.raises(ScheduleError, match=fault):
        check(bad, programs(bad))


def test_a_forward_before_its_trunks_is_caught():
    order = tuple(Action(kind, 0, n) for kind in "FB" for n in (1, 0))
    schedule = replace(build("gpipe", 1, 2), actions=(order,), parents=(-1, 0))
    with pytest.raises(ScheduleError, match="microbatch 1 comes before the F of its trunk 0"):
        check(schedule, programs(schedule))


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb_h1", "zb_v", "v_half"])
def test_an_order_without_the_lead_that_it_claims_is_caught(name):
    schedule = replace(build(name, 2, 8, lead=Lead(1)), lead=Lead(4))
    with pytest.raises(ScheduleError, match="is too early for 4 open trunks"):
        check(schedule, programs(schedule))


def test_forests_that_are_too_deep_or_not_in_pre_order_are_refused():
    with pytest.raises(ScheduleError, match="Microbatch 2 has 2 open trunks, and the .* for 1"):
        backward_order((-1, 0, 1), 1)
    with pytest.raises(ScheduleError, match="Microbatch 2 reads 0, which is no open trunk"):
        backward_order((-1, -1, 0), 2)


@pytest.mark.parametrize(("p", "m", "k"), [(2, 1, 8), (4, 8, 4), (4, 2, 6)])
def test_slices_shrink_the_bubble_and_the_stash_as_published(p, m, k):
    """Seq1F1B (Sun et al.): m sequences of k slices each."""
    schedule = for_parents(build("1f1b", p, m * k, lead=Lead(k - 1)), slice_parents(m * k, k))
    timeline = simulate(schedule, [ChunkCost(1, 1, 1)] * p)
    assert timeline.idle_fraction == pytest.approx((p - 1) / (m * k + p - 1))
    assert peak_stash(schedule)[0] == min(p + k - 1, m * k)


@pytest.mark.parametrize("name", ["1f1b", "zb_h1"])
def test_a_lead_before_a_slow_link_hides_it_and_leaves_the_later_stages_alone(name):
    costs = [ChunkCost(1, 1, 1)] * 4
    delays = [0.0, 3.0, 0.0]
    plain = build(name, 4, 32)
    ahead = build(name, 4, 32, lead=Lead(links=(0, 3, 0)))
    assert ahead.actions[2:] == plain.actions[2:]
    assert peak_stash(ahead)[:2] == tuple(stash + 3 for stash in peak_stash(plain)[:2])
    assert Graph(plain).span_s(costs, delays) > 1.3 * Graph(plain).span_s(costs)
    assert Graph(ahead).span_s(costs, delays) <= Graph(plain).span_s(costs) + 2 * 3.0


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_layouts_programs_serve_any_step_and_keep_replicas_in_step(name):
    plan = planned([*EMULATED, f"schedule={name}"])[2]
    plan = replace(plan, layout=with_lead(plan.layout, Lead(3)), fitted=False)
    layout = Plan.from_json(json.loads(json.dumps(plan.to_json()))).layout
    assert layout == plan.layout
    stages = [Programs(layout, stage, on_nccl=True) for stage in range(layout.mesh.pp)]
    random = Random(0)
    for count in (1, 2, 7, layout.schedule.microbatches):
        kinds = set()
        for parents in (forest(random, count, 3), forest(random, count, 3), (-1,) * count):
            own = [stage.training(count, parents) for stage in stages]
            check(for_parents(layout.with_microbatches(count).schedule, parents), own)
            kinds.add(tuple(step[:2] for step in own[0] if isinstance(step, Action)))
        assert len(kinds) == 1


def test_the_picture_and_the_trace_show_trunks():
    schedule = for_parents(build("1f1b", 1, 3, lead=Lead(1)), (-1, 0, 0))
    timeline = simulate(schedule, [ChunkCost(1, 1, 0)])
    picture = draw(timeline, 31).plain
    assert picture.startswith("stage 0 F0═F1─B1─F2─B2─B0═") and "═ a trunk" in picture
    assert from_trace(to_trace(timeline, 1, False)) == timeline
