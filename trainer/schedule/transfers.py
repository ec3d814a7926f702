"""Sends and receives, derived from the action lists.

NCCL has no tags, matches in order, and may hold up a whole rank. So all of a step's transfers are
put into one order, that of their simulated send times, and each stage issues its share in that
order. The earliest transfer that is still open then always has both its stages at hand.
"""

from bisect import bisect_right
from collections.abc import Sequence

from trainer.schedule.actions import (
    SENDS_IN_FLIGHT,
    Action,
    ChunkCost,
    Program,
    Receive,
    Schedule,
    Send,
)
from trainer.schedule.graph import Graph
from trainer.schedule.links import slow_links

_LEAST_S = 1e-9


def programs(
    schedule: Schedule,
    costs: Sequence[ChunkCost] | None = None,
    transfer_s: float | Sequence[float] = 0.0,
) -> tuple[Program, ...]:
    """Each stage's actions, with a send right after its producer and a receive before the action
    during which its send is due."""
    costs = costs or [ChunkCost(1.0, 1.0, 1.0)] * len(schedule.placement)
    return programs_of(Graph(schedule), costs, transfer_s)


def programs_of(
    graph: Graph, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float]
) -> tuple[Program, ...]:
    """The same for a caller that tries many costs on one schedule."""
    schedule = graph.schedule
    positive = [ChunkCost(*(max(time, _LEAST_S) for time in cost)) for cost in costs]
    if slow_links(transfer_s):
        ends, arrivals = graph.times_s(positive, transfer_s)
        in_flight = _sends_in_flight(graph, ends, arrivals)
    else:
        ends = graph.ends_s(positive, transfer_s)
        in_flight = [SENDS_IN_FLIGHT] * schedule.stages
    sends = graph.sends
    steps: list[list[Action | Send | Receive]] = [[] for _ in schedule.actions]
    # The sort is stable, so ties stay in the order of their dependencies.
    for number in sorted(range(1, len(ends)), key=ends.__getitem__):
        action = graph.actions[number - 1]
        steps[schedule.placement[action.chunk]].append(action)
        if transfer := sends.get(number):
            steps[transfer.source].append(Send(transfer, in_flight[transfer.source]))
            target = steps[transfer.target]
            # Going ahead of one more action, if that sends nothing, keeps the order and leaves
            # slack for a sender that is early.
            slack = bool(target) and isinstance(target[-1], Action)
            target.insert(len(target) - slack, Receive(transfer))
    return tuple(map(tuple, steps))


def _sends_in_flight(graph: Graph, ends: list[float], arrivals: dict[int, float]) -> list[int]:
    """For each stage, the most sends that it issues before one has arrived, and one to spare."""
    numbers: list[list[int]] = [[] for _ in graph.schedule.actions]
    for number, transfer in graph.sends.items():
        numbers[transfer.source].append(number)
    limits = []
    for own in map(sorted, numbers):
        sent_s = [ends[number] for number in own]
        open_sends = (bisect_right(sent_s, arrivals[number]) - n for n, number in enumerate(own))
        limits.append(max(SENDS_IN_FLIGHT, 1 + max(open_sends, default=0)))
    return limits


def forward_only(schedule: Schedule) -> tuple[Program, ...]:
    """The programs of an evaluation pass."""
    return programs(schedule.forwards())
