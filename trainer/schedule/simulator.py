"""What a schedule does under given costs. For many spans of one schedule, keep its `Graph`."""

from collections.abc import Sequence
from statistics import fmean

from trainer.schedule import registry
from trainer.schedule.actions import ChunkCost, Schedule
from trainer.schedule.graph import Graph, delays_s
from trainer.schedule.links import slow_links
from trainer.schedule.timeline import Event, Timeline, TransferEvent


def simulate(
    schedule: Schedule, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float] = 0.0
) -> Timeline:
    """Start each action as soon as its stage is free and its input has arrived.

    `costs` has one entry per chunk, and `transfer_s` one per boundary between chunks.
    """
    graph = Graph(schedule)
    if slow_links(transfer_s):
        ends, arrivals = graph.times_s(costs, transfer_s)
    else:
        ends = graph.ends_s(costs, transfer_s)
        arrivals = {}
    delays = delays_s(schedule.placement, transfer_s)
    stages: list[list[Event]] = [[] for _ in schedule.actions]
    durations = graph.durations_s(costs)
    for action, end, duration in zip(graph.actions, ends[1:], durations, strict=True):
        events = stages[schedule.placement[action.chunk]]
        # The maximum keeps rounding from making neighbours overlap.
        events.append(Event(action, max(end - duration, events[-1].end_s if events else 0.0), end))
    transfers = tuple(
        TransferEvent(transfer, ends[number], arrivals.get(number, ends[number] + delays[boundary]))
        for number, boundary, transfer in graph.transfers()
    )
    return Timeline(tuple(map(tuple, stages)), transfers, schedule.parents)


def peak_stash(schedule: Schedule) -> tuple[float, ...]:
    """Each stage's largest stash, in microbatches of the whole stage."""
    return tuple(count / schedule.chunks for count in schedule.most_stashed())


def ideal_idle_fraction(schedule: Schedule, costs: Sequence[ChunkCost] | None = None) -> float:
    """What the schedule's plain order idles with equal chunks and free transfers.

    `costs` give the proportions of F, I and W, which are otherwise equal.
    """
    mean = ChunkCost(*map(fmean, zip(*costs, strict=True))) if costs else ChunkCost(1.0, 1.0, 1.0)
    plain = registry.resized(schedule, schedule.microbatches)
    span_s = Graph(plain).span_s([mean] * len(plain.placement))
    work_s = sum(mean) * plain.chunks * plain.microbatches
    return max(0.0, 1 - work_s / span_s) if span_s else 0.0
