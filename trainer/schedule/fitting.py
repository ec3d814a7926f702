"""Zero-bubble orders fitted to chunks of unequal cost.

The published orders assume equal chunks. Real ones are not: the head does all its work in F, and
the embedding is nearly free. Here the step is played through with the real costs, each stage
choosing among the actions whose input has arrived, and filling its waits with W.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trainer.schedule.actions import NO_LEAD, Action, ActionKind, ChunkCost, Schedule
from trainer.schedule.graph import Graph, delays_s
from trainer.schedule.links import Ports, slow_links


class _Policy(NamedTuple):
    prefer: tuple[tuple[ActionKind, int], ...]  # a kind and which of the stage's chunks, best first
    patience: float  # no W starts if an input is due within this share of it
    taper: bool  # whether each stage runs one forward less ahead than the stage before it


# No policy is best for all costs. These complement each other, the most useful first.
_POLICIES = (
    _Policy((("I", 1), ("I", 0), ("F", 1), ("F", 0)), patience=0.5, taper=True),
    _Policy((("F", 1), ("I", 0), ("I", 1), ("F", 0)), patience=0.0, taper=False),
    _Policy((("F", 1), ("F", 0), ("I", 1), ("I", 0)), patience=0.0, taper=True),
    _Policy((("I", 1), ("F", 1), ("I", 0), ("F", 0)), patience=0.5, taper=True),
    _Policy((("I", 0), ("F", 1), ("I", 1), ("F", 0)), patience=0.5, taper=False),
)
_MOST_ACTIONS = 100_000  # over all plays of one fit, which keeps it to a fraction of a second
_LEAST_GAIN = 0.001


def fit(
    plain: Schedule, costs: Sequence[ChunkCost], transfer_s: float | Sequence[float]
) -> Schedule:
    """The shortest order found that stashes no more than `plain` on any stage."""
    policies = _POLICIES[: _MOST_ACTIONS // sum(map(len, plain.actions))]
    equal = all(
        math.isclose(time, first, rel_tol=1e-6)
        for cost in costs
        for time, first in zip(cost, costs[0], strict=True)
    )
    slow = slow_links(transfer_s)
    if (equal and plain.lead == NO_LEAD and not slow) or not policies:
        return plain
    best = plain
    best_s = Graph(plain).span_s(costs, transfer_s) * (1 - _LEAST_GAIN)
    delays = delays_s(plain.placement, transfer_s)
    room = plain.most_stashed()
    for policy in policies:
        play = _Play(plain, costs, delays, room, policy, Ports(slow))
        span_s = play.run()
        order = replace(plain, actions=tuple(map(tuple, play.orders)))
        if slow:  # the play queues transfers by their producers' starts, which is not exact
            span_s = Graph(order).span_s(costs, transfer_s)
        if span_s < best_s:
            best = order
            best_s = span_s
    return best


class _Play:
    def __init__(
        self,
        plain: Schedule,
        costs: Sequence[ChunkCost],
        delays: Sequence[float],
        room: Sequence[int],
        policy: _Policy,
        ports: Ports,
    ) -> None:
        self.placement = plain.placement
        self.policy = policy
        self.costs = costs
        self.delays = delays
        self.ports = ports
        stages = range(plain.stages)
        own = [plain.chunks_of(stage) for stage in stages]
        self.choices = [
            [(kind, own[s][lap], lap == 0) for kind, lap in policy.prefer if lap < plain.chunks]
            for s in stages
        ]
        self.room = list(room)
        self.microbatches = plain.microbatches
        # So many forwards come before the oldest backward.
        self.least_ahead = min(1 + plain.lead.trunks, plain.microbatches)
        # A stage's first chunk leaves places for its second, so those always get through.
        self.first_room = [places - (plain.chunks - 1) * self.least_ahead for places in room]
        self.arrivals: dict[str, list[list[float]]] = {k: [[] for _ in costs] for k in "FI"}
        self.arrivals["F"][0] = [0.0] * plain.microbatches
        self.done = {kind: [0] * len(costs) for kind in "FIW"}
        self.owed: list[deque[Action]] = [deque() for _ in stages]
        self.orders: list[list[Action]] = [[] for _ in stages]
        self.free_s = [0.0] * plain.stages
        self.wakeups = [(0.0, plain.placement[0])]

    def run(self) -> float:
        while self.wakeups:
            now, stage = heapq.heappop(self.wakeups)
            if now >= self.free_s[stage] and (action := self._choose(stage, now)):
                self._start(action, stage, now)
        return max(self.free_s)

    def _choose(self, stage: int, now: float) -> Action | None:
        owed = self.owed[stage]
        due = math.inf
        for kind, chunk, first in self.choices[stage]:
            n = self.done[kind][chunk]
            arrivals = self.arrivals[kind][chunk]
            if n == len(arrivals):
                continue
            if kind == "F":
                most = self.first_room[stage]
                ahead = max(self.least_ahead, most - self.policy.taper * stage)
                if first and n - self.done["I"][chunk] >= ahead:
                    continue
                if not self.room[stage] or (first and n - self.done["W"][chunk] >= most):
                    if owed and arrivals[n] <= now:
                        return owed.popleft()
                    continue
            if arrivals[n] <= now:
                return Action(kind, chunk, n)
            due = min(due, arrivals[n])
        if owed and due - now >= self.policy.patience * self.costs[owed[0].chunk][2]:
            return owed.popleft()
        return None

    def _start(self, action: Action, stage: int, now: float) -> None:
        kind, chunk, n = action
        end = self.free_s[stage] = now + self.costs[chunk]["FIW".index(kind)]
        self.orders[stage].append(action)
        self.done[kind][chunk] += 1
        heapq.heappush(self.wakeups, (end, stage))
        if kind == "F":
            self.room[stage] -= 1
            if chunk + 1 < len(self.placement):
                self._send("F", chunk, chunk + 1, end)
            elif n + 1 >= self.least_ahead:
                is_last = n + 1 == self.microbatches
                for _ in range(self.least_ahead if is_last else 1):
                    self._deliver("I", chunk, end)
        elif kind == "I":
            self.owed[stage].append(Action("W", chunk, n))
            if chunk:
                self._send("I", chunk, chunk - 1, end)
        else:
            self.room[stage] += 1

    def _send(self, kind: ActionKind, source: int, target: int, sent_s: float) -> None:
        if self.ports.links:
            sent_s = self.ports.start_s((self.placement[source], self.placement[target]), sent_s)
        self._deliver(kind, target, sent_s + self.delays[min(source, target)])

    def _deliver(self, kind: ActionKind, chunk: int, arrival_s: float) -> None:
        self.arrivals[kind][chunk].append(arrival_s)
        heapq.heappush(self.wakeups, (arrival_s, self.placement[chunk]))
