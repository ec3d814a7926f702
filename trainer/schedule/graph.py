"""The dependencies among a schedule's actions, sorted so that one pass can time them all."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from trainer.schedule.actions import Action, ChunkCost, Schedule, ScheduleError, Transfer
from trainer.schedule.links import Hop, Ports, slow_links

_COLUMN = {"F": 0, "I": 1, "W": 2, "B": 3}
_SHOWN_WAITS = 8


def delays_s(placement: Sequence[int], transfer_s: float | Sequence[float]) -> list[float]:
    """The delay between each chunk and the next. Chunks on one stage have none."""
    boundaries = len(placement) - 1
    given = [transfer_s] * boundaries if isinstance(transfer_s, int | float) else transfer_s
    if len(given) != boundaries:
        raise ValueError(f"{len(given)} transfer times for {boundaries} chunk boundaries")
    return [0.0 if placement[c] == placement[c + 1] else given[c] for c in range(boundaries)]


def deadlock(name: str, stage: int, wait: Callable[[int], tuple[str, int]]) -> ScheduleError:
    """Follow the waits from a stuck stage. `wait` describes one, and gives the stage waited for."""
    seen: dict[int, str] = {}
    while stage not in seen:
        seen[stage], stage = wait(stage)
    cycle = list(seen.values())[list(seen).index(stage) :]
    if len(cycle) > _SHOWN_WAITS:
        cycle[_SHOWN_WAITS - 1 : -1] = [f"({len(cycle) - _SHOWN_WAITS} more)"]
    return ScheduleError("\n  ".join([f"schedule={name} deadlocks in this cycle:", *cycle]))


class Graph:
    """A schedule made ready for timing under many costs. Raises ScheduleError on a deadlock.

    Actions are numbered from 1, each after all that it waits for. Number 0 is the step's start.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.actions: list[Action] = []
        # Per action: the one before it on its stage, the one that makes its input, the chunk
        # boundary between the two (-1 for none), and its place in the table of durations.
        self._nodes: list[tuple[int, int, int, int]] = []
        placement = schedule.placement
        last = len(schedule.placement) - 1
        forwards = [[0] * schedule.microbatches for _ in placement]
        backwards = [[0] * schedule.microbatches for _ in placement]
        done = [0] * schedule.stages
        latest = [0] * schedule.stages
        # A stage that cannot go on sleeps until its input, named by direction, chunk and
        # microbatch, is made.
        asleep: dict[tuple[bool, int, int], int] = {}
        awake = list(range(schedule.stages))
        while awake:
            stage = awake.pop()
            order = schedule.actions[stage]
            for index in range(done[stage], len(order)):
                kind, chunk, n = order[index]
                forward = kind == "F"
                made, source = (forwards, chunk - 1) if forward else (backwards, chunk + 1)
                producer = 0
                boundary = -1
                if kind != "W" and 0 <= source <= last:
                    producer = made[source][n]
                    boundary = min(chunk, source)
                    if not producer:
                        asleep[forward, source, n] = stage
                        break
                self.actions.append(order[index])
                self._nodes.append((latest[stage], producer, boundary, 4 * chunk + _COLUMN[kind]))
                latest[stage] = len(self._nodes)
                done[stage] = index + 1
                if kind != "W":
                    made[chunk][n] = latest[stage]
                    if (forward, chunk, n) in asleep:
                        awake.append(asleep.pop((forward, chunk, n)))
        self._last = latest

        def wait(stage: int) -> tuple[str, int]:
            action = schedule.actions[stage][done[stage]]
            source = action.chunk + (-1 if action.kind == "F" else 1)
            text = f"stage {stage}: {action} waits for chunk {source} on stage {placement[source]}"
            return text, placement[source]

        if asleep:
            raise deadlock(schedule.name, min(asleep.values()), wait)

    def durations_s(self, costs: Sequence[ChunkCost]) -> list[float]:
        """Return the duration of each of `actions`."""
        table = self._table(costs)
        return [table[node[3]] for node in self._nodes]

    def ends_s(
        self, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float] = 0.0
    ) -> list[float]:
        """When each action ends, by number. A transfer delays its consumer, and no stage."""
        if slow_links(transfer_s):
            return self.times_s(costs, transfer_s)[0]
        table = self._table(costs)
        delays = [*delays_s(self.schedule.placement, transfer_s), 0.0]
        ends = [0.0]
        for before, producer, boundary, column in self._nodes:
            free = ends[before]
            arrival = ends[producer] + delays[boundary]
            ends.append((free if free > arrival else arrival) + table[column])
        return ends

    def times_s(
        self, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float]
    ) -> tuple[list[float], dict[int, float]]:
        """When each action ends, and when its result arrives, both by the action's number.

        Transfers on slow links queue for their ports, so those are taken in the order of time.
        """
        table = self._table(costs)
        delays = delays_s(self.schedule.placement, transfer_s)
        ports = Ports(slow_links(transfer_s))
        onward = self._onward
        ends = [0.0] * (len(self._nodes) + 1)
        arrivals = {0: 0.0}
        left = [deque(numbers) for numbers in self._by_stage]
        awake = list(range(len(left)))
        queued: list[tuple[float, int]] = []
        while awake or queued:
            if not awake:
                sent, number = heapq.heappop(queued)
                boundary, hop = onward[number]
                arrivals[number] = ports.start_s(hop, sent) + delays[boundary]
                awake.append(hop[1])
            numbers = left[awake.pop()]
            while numbers:
                before, producer, _, column = self._nodes[numbers[0] - 1]
                if producer not in arrivals:
                    break
                number = numbers.popleft()
                end = ends[number] = max(ends[before], arrivals[producer]) + table[column]
                if number not in onward:
                    continue
                boundary, hop = onward[number]
                if hop in ports.links:
                    heapq.heappush(queued, (end, number))
                else:
                    arrivals[number] = end + delays[boundary]
                    awake.append(hop[1])
        return ends, arrivals

    @cached_property
    def _by_stage(self) -> list[list[int]]:
        numbers: list[list[int]] = [[] for _ in self.schedule.actions]
        for number, action in enumerate(self.actions, start=1):
            numbers[self.schedule.placement[action.chunk]].append(number)
        return numbers

    @cached_property
    def _onward(self) -> dict[int, tuple[int, Hop]]:
        """For each action whose result another chunk takes: the boundary, and the two stages."""
        stages = [self.schedule.placement[action.chunk] for action in self.actions]
        return {
            producer: (boundary, (stages[producer - 1], target))
            for target, (_, producer, boundary, _) in zip(stages, self._nodes, strict=True)
            if producer
        }

    def span_s(
        self, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float] = 0.0
    ) -> float:
        ends = self.ends_s(costs, transfer_s)
        return max(ends[number] for number in self._last)

    def transfers(self) -> Iterator[tuple[int, int, Transfer]]:
        """Yield the producer's number, the chunk boundary and the transfer, for each transfer."""
        placement = self.schedule.placement
        for consumer, (_, number, boundary, _) in zip(self.actions, self._nodes, strict=True):
            if number and placement[boundary] != placement[boundary + 1]:
                producer = self.actions[number - 1]
                stages = placement[producer.chunk], placement[consumer.chunk]
                yield number, boundary, Transfer(producer, consumer, *stages)

    @cached_property
    def sends(self) -> dict[int, Transfer]:
        """The transfers, by their producers' numbers."""
        return {number: transfer for number, _, transfer in self.transfers()}

    def _table(self, costs: Sequence[ChunkCost]) -> list[float]:
        if len(costs) != len(self.schedule.placement):
            raise ValueError(f"{len(costs)} costs for {len(self.schedule.placement)} chunks")
        return [time for f, i, w in costs for time in (f, i, w, i + w)]
