"""Proof that a step does all its work once, in a possible order, and ends."""

from collections.abc import Sequence

from trainer.schedule.actions import (
    Action,
    Program,
    Receive,
    Schedule,
    ScheduleError,
    Send,
    Transfer,
)
from trainer.schedule.graph import Graph, deadlock

# What a chunk has done with a microbatch so far, and what it may do next.
_NEXT = {"": "F", "F": "BI", "FI": "W", "FB": "", "FIW": ""}


def check(schedule: Schedule, programs: Sequence[Program]) -> None:
    """Raise ScheduleError unless the step ends, even if every transfer blocks its whole rank."""
    _check_actions(schedule)
    if schedule.parents:
        _check_trunks(schedule)
    elif schedule.lead.trunks:
        _check_lead(schedule)
    transfers = [transfer for _, _, transfer in Graph(schedule).transfers()]
    if len(programs) != schedule.stages:
        raise ScheduleError(f"There are {len(programs)} programs for {schedule.stages} stages.")
    outgoing: list[dict[Action, Transfer]] = [{} for _ in programs]
    incoming: list[dict[Action, Transfer]] = [{} for _ in programs]
    for transfer in transfers:
        outgoing[transfer.source][transfer.producer] = transfer
        incoming[transfer.target][transfer.consumer] = transfer
    for stage, program in enumerate(programs):
        _check_program(schedule, stage, program, outgoing[stage], incoming[stage])
    check_blocking(schedule.name, programs)


def _fault(schedule: Schedule, stage: int, action: Action, problem: str) -> ScheduleError:
    return ScheduleError(f"schedule={schedule.name}, stage {stage}: {action} {problem}.")


def _check_actions(schedule: Schedule) -> None:
    placement = schedule.placement
    if sorted(placement) != sorted([*range(schedule.stages)] * schedule.chunks) or not placement:
        raise ScheduleError(
            f"schedule={schedule.name} places its chunks on stages {list(placement)}. "
            f"Each of its {schedule.stages} stages must hold the same number."
        )
    history = [[""] * schedule.microbatches for _ in placement]
    for stage, order in enumerate(schedule.actions):
        for action in order:
            kind, chunk, n = action
            if not (0 <= chunk < len(placement) and 0 <= n < schedule.microbatches):
                raise _fault(schedule, stage, action, "is not part of the step")
            if placement[chunk] != stage:
                raise _fault(schedule, stage, action, f"belongs on stage {placement[chunk]}")
            past = history[chunk][n]
            if past + kind not in _NEXT:
                repeats = kind in past or "B" in past or (kind == "B" and "I" in past)
                needs = "I" if kind == "W" else "F"
                problem = "repeats work that is done" if repeats else f"comes before its {needs}"
                raise _fault(schedule, stage, action, problem)
            history[chunk][n] += kind
    for chunk, pasts in enumerate(history):
        for n, past in enumerate(pasts):
            if _NEXT[past]:
                action = Action("F" if not past else "B" if past == "F" else "W", chunk, n)
                raise _fault(schedule, placement[chunk], action, "is missing")


def _check_trunks(schedule: Schedule) -> None:
    """A trunk's forward lends what its descendants read, and its backward needs their gradients."""
    for stage, order in enumerate(schedule.actions):
        done: set[tuple[bool, int, int]] = set()  # by direction, chunk and microbatch
        for action in order:
            kind, chunk, n = action
            trunk = schedule.parents[n]
            if kind == "F" and trunk >= 0 and (True, chunk, trunk) not in done:
                raise _fault(schedule, stage, action, f"comes before the F of its trunk {trunk}")
            if kind in "BI" and (False, chunk, trunk) in done:
                early = action._replace(microbatch=trunk)
                raise _fault(schedule, stage, early, f"comes before that of its descendant {n}")
            done.add((kind == "F", chunk, n))


def _check_lead(schedule: Schedule) -> None:
    """The order must still work when its backwards are numbered for any forest within its lead."""
    lead = schedule.lead.trunks
    for stage, order in enumerate(schedule.actions):
        forwards = [0] * len(schedule.placement)
        backwards = [0] * len(schedule.placement)
        for action in (action for action in order if action.kind != "W"):
            kind, chunk, n = action
            counts = forwards if kind == "F" else backwards
            if n != counts[chunk]:
                raise _fault(schedule, stage, action, "is out of turn, which trunks do not allow")
            if kind != "F" and forwards[chunk] < min(n + 1 + lead, schedule.microbatches):
                raise _fault(schedule, stage, action, f"is too early for {lead} open trunks")
            counts[chunk] += 1


def _check_program(
    schedule: Schedule,
    stage: int,
    program: Program,
    outgoing: dict[Action, Transfer],
    incoming: dict[Action, Transfer],
) -> None:
    """Takes each transfer out of `outgoing` or `incoming` as the program issues it."""
    order = iter(schedule.actions[stage])
    done: set[Action] = set()
    for step in program:
        if isinstance(step, Send):
            producer = step.transfer.producer
            if outgoing.pop(producer, None) != step.transfer:
                raise _fault(schedule, stage, producer, "has a send too many")
            if producer not in done:
                raise _fault(schedule, stage, producer, "comes after its send")
        elif isinstance(step, Receive):
            if incoming.pop(step.transfer.consumer, None) != step.transfer:
                raise _fault(schedule, stage, step.transfer.consumer, "has a receive too many")
        elif step != next(order, None):
            raise _fault(schedule, stage, step, "is not where the schedule has it")
        elif step in incoming:
            raise _fault(schedule, stage, step, "has no receive before it")
        else:
            done.add(step)
    if missing := next(order, None):
        raise _fault(schedule, stage, missing, "is missing from the program")
    if outgoing:
        raise _fault(schedule, stage, next(iter(outgoing)), "has no send after it")


def check_blocking(name: str, programs: Sequence[Program]) -> None:
    """Play the transfers such that each holds both its stages until they meet."""
    queues = [
        [step.transfer for step in reversed(program) if not isinstance(step, Action)]
        for program in programs
    ]

    def peer(stage: int) -> int:
        transfer = queues[stage][-1]
        return transfer.target if transfer.source == stage else transfer.source

    awake = list(range(len(queues)))
    while awake:
        stage = awake.pop()
        if queues[stage] and queues[other := peer(stage)][-1:] == queues[stage][-1:]:
            queues[stage].pop()
            queues[other].pop()
            awake += (stage, other)

    def wait(stage: int) -> tuple[str, int]:
        producer, consumer, source, target = queues[stage][-1]
        if source == stage:
            return f"stage {stage} waits to send {producer} to stage {target}", target
        return f"stage {stage} waits to receive for {consumer} from stage {source}", source

    for stage, queue in enumerate(queues):
        if queue:
            raise deadlock(name, stage, wait)
