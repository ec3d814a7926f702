"""One step as the findings see it: scaled to the size that the plan's times are for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from trainer.config.mesh import Mesh
from trainer.diagnosis.loads import StepLoad
from trainer.diagnosis.uneven import expert_imbalance
from trainer.planning.plan import Layout
from trainer.schedule.records import StepRecord
from trainer.schedule.timeline import Timeline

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
        return cls(work_s, times, delays_s, costs, experts, parents)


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


def _delays_s(timeline: Timeline) -> dict[StagePair, float]:
    """Measure each link's delay on the transfers that a stage had to wait for. Averaging the two
    directions cancels the offset between the two hosts' clocks."""
    stride = 1 + len(timeline.transfers) // _MOST_TRANSFERS
    seen: dict[tuple[int, int], list[float]] = defaultdict(list)
    # An odd stride keeps both directions, which often alternate.
    for (_, _, source, target), sent_s, arrived_s in timeline.transfers[:: stride | 1]:
        events = timeline.stages[target]
        ended = bisect_right(events, arrived_s, key=lambda event: event.end_s)
        if not ended or events[ended - 1].end_s < max(sent_s, (sent_s + arrived_s) / 2):
            seen[source, target].append(arrived_s - sent_s)
    directions: dict[StagePair, list[float]] = defaultdict(list)
    for pair, delays in seen.items():
        directions[link(*pair)].append(median(delays))
    return {pair: max(0.0, fmean(delays)) for pair, delays in directions.items()}
