"""One step as the findings see it: scaled to the size that the plan's times are for."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from statistics import fmean, median
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from trainer.config.mesh import Mesh
from trainer.diagnosis.loads import StepLoad
from trainer.diagnosis.uneven import expert_imbalance
from trainer.planning.plan import Layout
from trainer.schedule.records import StepRecord
from trainer.schedule.timeline import Timeline, TransferEvent

StagePair = tuple[int, int]  # two stages, the lower first

_COLUMN = {"F": 0, "I": 1, "B": 1, "W": 2}
_MOST_TRANSFERS = 4096  # read per step
_WORK_TIMES = ("busy_s", "experts_s", "tp_s", "cp_s", "ep_s")
_WAITS = ("wait_s", "core_wait_s")
_TIMES = ("step_s", "span_s", "data_s", "reduce_s", "optimizer_s", *_WORK_TIMES, *_WAITS)
_FIXED_SHARES = np.linspace(0, 1, 11)  # of a microbatch's time, which its size does not change


def link(source: int, target: int) -> StagePair:
    return min(source, target), max(source, target)


class Sample(NamedTuple):
    work_s: np.ndarray  # by rank, chunk of its stage, and F, I or W; per microbatch
    ranks: np.ndarray  # by rank, with a field for each of _TIMES
    delays_s: dict[StagePair, float]
    microbatch_costs: np.ndarray  # by replica and microbatch, over their mean; may be empty
    expert_imbalance: np.ndarray  # by stage
    parents: Sequence[Sequence[int]] = ()  # by replica and microbatch; may be empty
    gaps_s: Mapping[StagePair, float] = MappingProxyType({})  # see `_gaps_s`

    @property
    def step_s(self) -> float:
        return float(self.ranks["step_s"].max())

    @classmethod
    def of(cls, record: StepRecord, layout: Layout, load: StepLoad) -> "Sample":
        mesh = layout.mesh
        schedule = layout.schedule
        ranks = sorted(record.ranks, key=lambda rank: rank.rank)
        microbatches = load.chunks.mean(axis=0)
        work_s = np.zeros((mesh.size, schedule.chunks, 3))
        for rank in ranks:
            for (kind, chunk), time_s in rank.work_s.items():
                place = rank.rank, schedule.local_indices[chunk], _COLUMN[kind]
                work_s[place] += time_s / microbatches[chunk]
        times = np.array(list(map(attrgetter(*_TIMES), ranks)), [(name, float) for name in _TIMES])
        costs = np.array([each.microbatch_costs for each in record.loads])
        costs = costs / costs.mean() if costs.size else costs
        work_s *= _evening(layout, times, costs, load)[:, None, None]
        _scale_to_plan(times, layout, load)
        stages = (ranks[mesh.rank(stage) : mesh.rank(stage + 1)] for stage in range(mesh.pp))
        experts = np.array([expert_imbalance(own) for own in stages])
        # A small transfer may be all latency, so only a large one is scaled.
        growth = max(1.0, load.growth[0])
        delays_s = {pair: delay / growth for pair, delay in _delays_s(record.timeline).items()}
        parents = [each.parents for each in record.loads if each.parents]
        gaps_s = {pair: gap / growth for pair, gap in _gaps_s(record.timeline).items()}
        return cls(work_s, times, delays_s, costs, experts, parents, gaps_s)


def _scale_to_plan(times: np.ndarray, layout: Layout, load: StepLoad) -> None:
    """Turn the ranks' times into those of a step of the planned size."""
    work = load.stages.mean(axis=1) / layout.schedule.microbatches
    for name in _WORK_TIMES:
        times[name] /= np.repeat(work, layout.mesh.stage_size)
    step_s = max(times["step_s"].max(), 1e-12)
    extra_s = times["span_s"].max() * (1 - 1 / load.span)
    for name in _WAITS:
        times[name] *= 1 - extra_s / step_s
    times["step_s"] -= extra_s
    times["span_s"] /= load.span


def _evening(
    layout: Layout, times: np.ndarray, microbatch_costs: np.ndarray, load: StepLoad
) -> np.ndarray:
    """Return the factor that takes out of each rank's work what is not its device's doing: that
    it was given more or longer documents than its peers, or busier experts."""
    mesh = layout.mesh
    busy_s = np.maximum(times["busy_s"], 1e-12).reshape(mesh.pp, -1)
    # A device's pace is read from its work outside the experts, which routing does not change.
    pace = np.maximum(busy_s - times["experts_s"].reshape(mesh.pp, -1) * (mesh.ep > 1), 1e-12)
    if layout.batching:
        pace = _evenest_pace(mesh, pace, load.stages)
    elif microbatch_costs.size:
        pace /= np.repeat(microbatch_costs.mean(axis=1), mesh.cp * mesh.tp)
    even_s = pace * (busy_s.sum(axis=1) / pace.sum(axis=1))[:, None]
    return (even_s / busy_s).ravel()


def _evenest_pace(mesh: Mesh, busy_s: np.ndarray, stage_loads: np.ndarray) -> np.ndarray:
    """Divide each rank's time by its load, giving the devices the benefit of the doubt.

    Replicas' loads can differ widely, and it is not known how much of a small one's time is fixed.
    Each stage takes the share under which its ranks differ least.
    """
    loads = np.repeat(stage_loads / stage_loads.mean(axis=1, keepdims=True), mesh.cp * mesh.tp, 1)
    fixed = _FIXED_SHARES[:, None, None]
    paces = busy_s / (fixed + (1 - fixed) * loads)
    return paces[np.log(paces).std(axis=2).argmin(axis=0), np.arange(mesh.pp)]


def _awaited(timeline: Timeline) -> Iterator[TransferEvent]:
    """The transfers that a stage had to wait for, and whose arrival is therefore known."""
    stride = 1 + len(timeline.transfers) // _MOST_TRANSFERS
    # An odd stride keeps both directions, which often alternate.
    for each in timeline.transfers[:: stride | 1]:
        events = timeline.stages[each.transfer.target]
        ended = bisect_right(events, each.arrived_s, key=lambda event: event.end_s)
        halfway_s = max(each.sent_s, (each.sent_s + each.arrived_s) / 2)
        if not ended or events[ended - 1].end_s < halfway_s:
            yield each


def _delays_s(timeline: Timeline) -> dict[StagePair, float]:
    """Averaging a link's two directions cancels the offset between the two hosts' clocks."""
    seen: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (_, _, source, target), sent_s, arrived_s in _awaited(timeline):
        seen[source, target].append(arrived_s - sent_s)
    directions: dict[StagePair, list[float]] = defaultdict(list)
    for pair, delays in seen.items():
        directions[link(*pair)].append(median(delays))
    return {pair: max(0.0, fmean(delays)) for pair, delays in directions.items()}


def _gaps_s(timeline: Timeline) -> dict[StagePair, float]:
    """The least time from a known arrival to the next. No transfer occupies its link for longer."""
    arrivals_s: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (_, _, source, target), _, arrived_s in timeline.transfers:
        arrivals_s[source, target].append(arrived_s)
    for times_s in arrivals_s.values():
        times_s.sort()
    gaps_s: dict[StagePair, float] = {}
    for (_, _, source, target), _, arrived_s in _awaited(timeline):
        times_s = arrivals_s[source, target]
        if (following := bisect_right(times_s, arrived_s)) < len(times_s):
            pair = link(source, target)
            gaps_s[pair] = min(gaps_s.get(pair, math.inf), times_s[following] - arrived_s)
    return gaps_s
