"""The receives as they are posted on NCCL."""

import json

import pytest
from hypothesis import given

from benchmarks.gpu.spinning import JOB, LAYOUTS, play
from tests.planning.plans import planned
from tests.schedule.cases import costed, seeded
from trainer.engine.programs import Programs
from trainer.planning.plan import Plan
from trainer.schedule.actions import Action, ChunkCost, Receive, Send, Transfer
from trainer.schedule.checker import check, check_blocking
from trainer.schedule.posting import posted_late
from trainer.schedule.registry import NAMES, build
from trainer.schedule.simulator import simulate
from trainer.schedule.transfers import forward_only, programs


def places(program):
    """Each transfer in its order, with the number of actions before it."""
    steps = [(n, step) for n, step in enumerate(program) if not isinstance(step, Action)]
    return {step: n - earlier for earlier, (n, step) in enumerate(steps)}


@seeded(60)
@given(costed(stages=6, microbatches=12))
def test_only_receives_move_and_only_later_and_never_past_a_transfer(case):
    schedule, costs, delays = case
    early = programs(*case)
    late = posted_late(early, simulate(*case))
    check(schedule, late)
    for before, after in zip(map(places, early), map(places, late), strict=True):
        assert list(before) == list(after)
        for step, place in after.items():
            assert place == before[step] if isinstance(step, Send) else place >= before[step]
    evaluation = simulate(schedule.forwards(), costs, delays)
    check_blocking(schedule.name, posted_late(forward_only(schedule), evaluation))


@pytest.mark.parametrize(
    ("first_s", "transfer_s", "actions_before"),
    [
        (1.0, 0.0, 1),  # sent just as the receiver ends its first action
        (1.0, 0.5, 0),  # the same, but the first action runs 0.5 s past the send
        (1.0, 0.01, 1),  # hiding 0.01 s is not worth 0.99 s of spinning
        (2.0, 0.5, 1),  # the receiver is idle before the send, so posting late hides as much
    ],
)
def test_a_receive_is_posted_before_an_action_only_to_hide_its_transfer(
    first_s, transfer_s, actions_before
):
    case = build("gpipe", 2, 2), [ChunkCost(first_s, 1, 1), ChunkCost(1, 1, 1)], transfer_s
    receiver = posted_late(programs(*case), simulate(*case))[1]
    second = Receive(Transfer(Action("F", 0, 1), Action("F", 1, 1), 0, 1))
    assert places(receiver)[second] == actions_before


@pytest.mark.parametrize("name", NAMES)
def test_kernels_spin_far_less_and_the_step_is_hardly_longer(name):
    plan = planned(f"{JOB} {LAYOUTS[0]} schedule={name}")
    assert plan.layout.step_programs(on_nccl=False) == plan.layout.programs
    early = play(plan.layout.programs, plan.timeline())
    late = play(plan.layout.step_programs(on_nccl=True), plan.timeline())
    assert late.spinning < 0.4 * early.spinning
    assert late.span_s < 1.005 * early.span_s
    stored = Plan.from_json(json.loads(json.dumps(plan.to_json()))).layout
    assert stored.step_programs(on_nccl=True) == plan.layout.step_programs(on_nccl=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_stages_programs_match_at_any_number_of_microbatches(name):
    """A step of examples may have fewer microbatches than stages, or an odd number."""
    layout = planned(f"{JOB} {LAYOUTS[0]} schedule={name}").layout
    stages = [Programs(layout, stage, on_nccl=True) for stage in range(layout.mesh.pp)]
    for count in (1, 2, 3, 5, 9):
        schedule = build(name, len(stages), count, layout.schedule.chunks)
        check(schedule, tuple(stage.training(count) for stage in stages))
        evaluation = tuple(stage.forward_only(count) for stage in stages)
        check_blocking(name, evaluation)
        for stage, program in enumerate(evaluation):
            actions = [step for step in program if isinstance(step, Action)]
            assert len(actions) == count * len(schedule.chunks_of(stage))


@pytest.mark.parametrize("name", ["1f1b", "zb_v"])
def test_a_slow_links_transfers_stay_hidden(name):
    network = "hardware.devices_per_node=2 hardware.inter_node_gb_per_s=2"
    plan = planned(f"{JOB} {LAYOUTS[0]} {network} schedule={name}")
    planned_as = plan.timeline(), plan.layout.slow_links
    early = play(plan.layout.programs, *planned_as)
    late = play(plan.layout.step_programs(on_nccl=True), *planned_as)
    assert late.span_s < 1.01 * early.span_s
