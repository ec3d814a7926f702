"""Works out the time and memory of any cuts under one schedule and workload."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.models.units import Recompute
from trainer.planning.costs.workload import Workload
from trainer.planning.memory.activations import StashCost
from trainer.planning.memory.peak import LiveActivations
from trainer.planning.memory.state import Span, StateBytes
from trainer.planning.search.partition import Bounds
from trainer.schedule import registry, transfers
from trainer.schedule.actions import ChunkCost, Program, Schedule
from trainer.schedule.graph import Graph

# If full recomputation needs this many times the room, no mix of modes will fit either.
_HOPELESS = 2


class StageLoad(NamedTuple):
    """A stage's chunks, each recomputed as little as the budget allows."""

    stashes: tuple[StashCost, ...]
    costs: tuple[ChunkCost, ...]
    work_s: float  # per microbatch
    state: StateBytes
    peak_bytes: float
    reduce_s: float
    optimizer_s: float


@dataclass(frozen=True)
class Candidate:
    trial: "Trial"
    bounds: Bounds
    loads: tuple[StageLoad, ...]

    @cached_property
    def peak_bytes(self) -> float:
        return max(load.peak_bytes for load in self.loads)

    @property
    def rooms_bytes(self) -> list[float]:
        """What each stage leaves of its budget, which is negative where it does not fit."""
        budgets = self.trial.workload.budgets
        return [budget - load.peak_bytes for budget, load in zip(budgets, self.loads, strict=True)]

    @property
    def excess_bytes(self) -> float:
        return max(0.0, -min(self.rooms_bytes))

    @property
    def slowest_s(self) -> float:
        return max(load.work_s for load in self.loads)

    @property
    def recomputes(self) -> bool:
        return any(stash.extra_s for load in self.loads for stash in load.stashes)

    @cached_property
    def costs(self) -> tuple[ChunkCost, ...]:
        return tuple(self.loads[stage].costs[n] for stage, n in self.trial.slots)

    @cached_property
    def ends_s(self) -> list[float]:
        """When each stage's last action ends."""
        ends = self.trial.graph.ends_s(self.costs, self.trial.transfer_s)
        return [self.trial.stretch * ends[number] for number in self.trial.last_actions]

    @cached_property
    def step_s(self) -> float:
        reduced = max(
            end + load.reduce_s for end, load in zip(self.ends_s, self.loads, strict=True)
        )
        agree_s = self.trial.workload.agree_s(self.bounds, self.trial.schedule.placement)
        return reduced + agree_s + max(load.optimizer_s for load in self.loads)

    @property
    def merit(self) -> tuple[float, float]:
        """A sort key, best first. Candidates that do not fit are ranked by their memory."""
        return (self.excess_bytes, 0.0) if self.excess_bytes else (0.0, self.step_s)

    def with_buffers(self) -> "Candidate":
        """Count the transfer buffers of its programs, which may call for more recomputation.
        That changes the costs and so the programs, but sizes only grow, so this settles."""
        if self.trial.programs:
            return self
        counted = self
        while True:
            trial = counted.trial
            costs = counted.costs
            counted = trial.with_programs(costs).candidate(self.bounds)
            if counted.costs == costs:
                return counted


class Trial:
    def __init__(self, workload: Workload, schedule: Schedule, fitted: bool = False) -> None:
        self.workload = workload
        self.schedule = schedule
        self.fitted = fitted
        placement = schedule.placement
        self.size = sum(map(len, schedule.actions))
        self.transfer_s = workload.transfer_s(placement)
        self.chunks = [schedule.chunks_of(stage) for stage in range(schedule.stages)]
        self.slots = list(zip(placement, schedule.local_indices, strict=True))
        self.live = [
            LiveActivations(
                chunks,
                workload.buffer_bytes,
                workload.input_bytes + workload.waiting_bytes(placement, stage),
                workload.slices.lengths if workload.slices else (),
            )
            for stage, chunks in enumerate(self.chunks)
        ]
        # For each stage and chunk, the kind of its last action after the stage's last transfer.
        self._closing = [
            {action.chunk: action.kind for action in schedule.after_last_transfer(stage)}
            for stage in range(schedule.stages)
        ]
        self._loads: dict[tuple[int, ...], StageLoad] = {}
        # Other costs mostly leave a stage's buffers as they are. So all copies share these two.
        self._alike: dict[Hashable, LiveActivations] = {}
        self._fastest: dict[Hashable, tuple[StashCost, ...]] = {}
        self.programs: tuple[Program, ...] | None = None
        # Every batch size of a ramp must fit, and fewer microbatches can stash more: interleaving
        # 7 on 4 stages holds all 7, where 8 pass in two groups of 4.
        counts = workload.other_counts(schedule.name) - {schedule.microbatches}
        self._others = [registry.resized(schedule, count) for count in sorted(counts)]
        for own in (schedule, *self._others):
            self._walk(own.actions)

    def with_programs(self, costs: Sequence[ChunkCost]) -> "Trial":
        """Return a copy that has the programs for these costs, and counts their buffers too."""
        programs = transfers.programs_of(self.graph, costs, self.transfer_s)
        trial = copy(self)
        trial.live = [live.copy() for live in self.live]
        trial._loads = {}
        trial.programs = programs
        trial._walk(programs)
        for schedule in self._others:
            trial._walk(transfers.programs(schedule, costs, self.transfer_s))
        trial.live = [
            self._alike.setdefault((stage, live.moments), live)
            for stage, live in enumerate(trial.live)
        ]
        return trial

    def _walk(self, programs: Sequence[Program]) -> None:
        for live, program in zip(self.live, programs, strict=True):
            live.walk(program)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.schedule)

    @cached_property
    def stretch(self) -> float:
        """What uneven microbatches do to the span. It changes too little with the cuts to be
        simulated for each."""
        return self.workload.stretch(self.graph)

    @cached_property
    def last_actions(self) -> list[int]:
        latest = {action.chunk: n for n, action in enumerate(self.graph.actions, start=1)}
        return [max(latest[chunk] for chunk in chunks) for chunks in self.chunks]

    def candidate(self, bounds: Bounds) -> Candidate:
        spans = list(pairwise(bounds))
        loads = (self.load(s, *(spans[c] for c in chunks)) for s, chunks in enumerate(self.chunks))
        return Candidate(self, bounds, tuple(loads))

    def load(self, stage: int, *spans: Span) -> StageLoad:
        key = (stage, *(self.workload.span_key(*span) for span in spans))
        if key not in self._loads:
            self._loads[key] = self._load(stage, spans, key)
        return self._loads[key]

    def _load(self, stage: int, spans: tuple[Span, ...], key: Hashable) -> StageLoad:
        work = self.workload
        live = self.live[stage]
        held = work.state.held(spans)
        state = work.state.device_bytes(held)
        owed = work.lent_gradient_bytes(spans)
        room = work.budgets[stage] - sum(state) - owed

        def all_in(mode: Recompute) -> tuple[StashCost, ...]:
            return tuple(work.stashes.choices(*span, (mode,))[0] for span in spans)

        stashes = all_in(work.modes[0])
        if (peak := live.peak(stashes)) > room and len(work.modes) > 1:
            stashes = all_in("full")
            if live.peak(stashes) < _HOPELESS * room:
                choices = [work.stashes.choices(*span, work.modes) for span in spans]
                if (live, key) not in self._fastest:
                    self._fastest[live, key] = live.fastest(choices, room)
                stashes = self._fastest[live, key]
                work.mixed += sum(map(len, choices))
            peak = live.peak(stashes)
        slow = work.slowness[stage]
        times = work.times(np.array(spans), self.schedule.split)[:, 0].tolist()
        costs = tuple(
            ChunkCost(slow * f, slow * (i + stash.extra_s), slow * w)
            for (f, i, w), stash in zip(times, stashes, strict=True)
        )
        closing_s = sum(
            cost.weight_grad_s + cost.input_grad_s * (kind == "B")
            for chunk, cost in zip(self.chunks[stage], costs, strict=True)
            if (kind := self._closing[stage].get(chunk))
        )
        return StageLoad(
            stashes,
            costs,
            sum(map(sum, costs)),
            state,
            sum(state) + max(peak + owed, work.state.update_bytes(held)),
            work.reduce_s(held, closing_s),
            work.optimizer_s(held, work.rated[stage]),
        )
