"""Orders for microbatches that read the keys of earlier ones, their *trunks*.

`parents` has, for each microbatch, the nearest trunk that it reads, or -1. Microbatches are
numbered in pre-order, which is the order of the forwards. The backwards run in post-order, so that
a trunk's follows those of its descendants. With at most d open trunks, the n-th backward needs no
forward beyond the (n + d)-th, so one order with a lead of d serves every such forest. Only the
numbers of the backwards change, and replicas with unlike forests run the same kinds of action.
"""

from collections.abc import Sequence
from dataclasses import replace

from trainer.schedule.actions import (
    Action,
    Program,
    Receive,
    Schedule,
    ScheduleError,
    Send,
    Transfer,
)


def slice_parents(microbatches: int, slices: int) -> tuple[int, ...]:
    """Return the parents where each row is cut into so many slices."""
    return tuple(n - 1 if n % slices else -1 for n in range(microbatches))


def backward_order(parents: Sequence[int], lead: int) -> list[int]:
    """Return the microbatches in post-order. Refuse a forest that needs a longer lead."""
    closed = []
    path: list[int] = []
    for microbatch, parent in enumerate(parents):
        while path and path[-1] != parent:
            closed.append(path.pop())
        if parent != -1 and not path:
            raise ScheduleError(f"Microbatch {microbatch} reads {parent}, which is no open trunk.")
        if len(path) > lead:
            raise ScheduleError(
                f"Microbatch {microbatch} has {len(path)} open trunks, and the schedule has a lead "
                f"for {lead}."
            )
        path.append(microbatch)
    return closed + path[::-1]


def for_parents(schedule: Schedule, parents: Sequence[int]) -> Schedule:
    """Return the schedule that a replica with these trunks runs."""
    order = backward_order(parents, schedule.lead.trunks)
    actions = tuple(tuple(_renumbered(a, order) for a in own) for own in schedule.actions)
    return replace(schedule, actions=actions, parents=tuple(parents))


def renumbered(program: Program, order: Sequence[int]) -> Program:
    """Return the program with its backwards in this order. Each transfer keeps its place."""
    steps: list[Action | Send | Receive] = []
    for step in program:
        if isinstance(step, Action):
            steps.append(_renumbered(step, order))
        elif step.transfer.producer.kind == "F":
            steps.append(step)
        else:
            producer, consumer, source, target = step.transfer
            ends = _renumbered(producer, order), _renumbered(consumer, order)
            steps.append(replace(step, transfer=Transfer(*ends, source, target)))
    return tuple(steps)


def _renumbered(action: Action, order: Sequence[int]) -> Action:
    kind, chunk, place = action
    return action if kind == "F" else Action(kind, chunk, order[place])
