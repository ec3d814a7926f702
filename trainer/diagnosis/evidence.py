"""What the recent steps measured, as medians that a noisy step or two cannot move."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from trainer.models.units import ModelSpec
from trainer.planning.measured import MOSTLY, Measured, attribute, comparable_units, predicted_s
from trainer.planning.plan import Layout, Plan
from trainer.schedule.records import StepRecord
from trainer.schedule.timeline import Timeline

StagePair = tuple[int, int]  # two stages, the lower first

_COLUMN = {"F": 0, "I": 1, "B": 1, "W": 2}
_SLOW_BESIDE_PEERS = 0.10
_SLOW_BESIDE_PLAN = 0.12  # more, since this comparison rests on predicted costs
_MOST_TRANSFERS = 4096  # read per step


def link(source: int, target: int) -> StagePair:
    return min(source, target), max(source, target)


def steady_excess(ratios: np.ndarray, least: float) -> np.ndarray:
    """Return the median ratio over steps (axis 0) where the excess is steady, and 1 elsewhere.

    It is steady if the median exceeds 1 by `least`, and three steps in four by half as much.
    """
    middle, often = np.median(ratios, axis=0), (ratios >= 1 + least / 2).mean(axis=0)
    return np.where((middle >= 1 + least) & (often >= 0.75), middle, 1.0)


class Sample(NamedTuple):
    """One step, cut down to what findings need."""

    work_s: np.ndarray  # by rank, chunk of its stage, and F, I or W; per microbatch
    step_s: np.ndarray  # this and the next three: by rank
    span_s: np.ndarray
    tp_s: np.ndarray
    data_s: np.ndarray
    delays_s: dict[StagePair, float]

    @classmethod
    def of(cls, record: StepRecord, layout: Layout) -> "Sample":
        work_s = np.zeros((layout.mesh.size, layout.schedule.chunks, 3))
        totals = np.zeros((4, layout.mesh.size))
        for rank in record.ranks:
            totals[:, rank.rank] = rank.step_s, rank.span_s, rank.tp_s, rank.data_s
            for (kind, chunk), time_s in rank.work_s.items():
                work_s[rank.rank, layout.schedule.local_indices[chunk], _COLUMN[kind]] += time_s
        step_s, span_s, tp_s, data_s = totals
        work_s /= layout.schedule.microbatches
        return cls(work_s, step_s, span_s, tp_s, data_s, _delays_s(record.timeline))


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


class Evidence:
    def __init__(
        self, model: ModelSpec, plan: Plan, samples: Sequence[Sample], hosts: Sequence[str]
    ) -> None:
        self.model, self.plan, self.samples, self.hosts = model, plan, samples, hosts
        self.mesh, self.placement = plan.layout.mesh, list(plan.layout.schedule.placement)
        self.step_s = float(np.median([sample.step_s.max() for sample in samples]))
        work_s = np.stack([sample.work_s for sample in samples])
        # By step, stage, rank of that stage, chunk of that stage, and F, I or W.
        self._work_s = work_s.reshape(len(samples), self.mesh.pp, -1, *work_s.shape[2:])
        totals = np.maximum(self._work_s.sum(axis=(3, 4)), 1e-12)
        self.fastest_s = np.median(totals, axis=0).min(axis=1)  # by stage
        # The lower median of a stage's ranks stands for a healthy one. The fastest does where it
        # is clearly faster, unless the median is known to keep to the plan.
        order, stages = np.argsort(np.median(totals, axis=0), axis=1), np.arange(self.mesh.pp)
        fastest, middle = order[:, 0], order[:, (totals.shape[2] - 1) // 2]
        ratios = totals[:, stages, middle] / totals[:, stages, fastest]
        behind = steady_excess(ratios, _SLOW_BESIDE_PEERS) > 1
        behind &= self._beside_plan(self._work_s[:, stages, middle]) > 1
        usual = np.where(behind, fastest, middle)
        self._usual_s = self._work_s[:, stages, usual]
        beside_peers = steady_excess(totals / totals[:, stages, usual, None], _SLOW_BESIDE_PEERS)
        factors = self._beside_plan(self._usual_s)
        self.speed_known = np.isfinite(factors)
        # Several hosts seldom fall behind together: there the prediction may be wrong.
        one_host = [len(self.stage_hosts(stage)) == 1 for stage in range(self.mesh.pp)]
        self.whole_stage = np.where(self.speed_known & one_host, factors, 1.0)
        self.slow = beside_peers * self.whole_stage[:, None]  # by stage and rank of that stage
        self.slowness = self.slow.max(axis=1)
        # By step and stage: a healthy device's work on one microbatch.
        self.stage_s = self._usual_s.sum(axis=(2, 3)) / self.whole_stage

    def stage_hosts(self, stage: int) -> list[str]:
        return list(dict.fromkeys(self.hosts[rank] for rank in self.mesh.stage_ranks(stage)))

    def _beside_plan(self, usual_s: np.ndarray) -> np.ndarray:
        """How much slower all of a stage's devices are than the other stages', given what its
        units should cost, or inf if that cannot be told. Forward and backward must agree."""
        layout, stages = self.plan.layout, self.mesh.pp
        units_s = predicted_s(self.plan)
        owner = np.repeat(self.placement, np.diff(layout.bounds))
        known = comparable_units(self.model, layout)
        work_s = usual_s.sum(axis=2)
        factors = np.full(stages, np.inf)
        for planned, measured in zip(
            units_s.T, (work_s[..., 0], work_s[..., 1:].sum(axis=2)), strict=True
        ):
            whole, shared = (np.bincount(owner, x, stages) for x in (planned, planned * known))
            told = np.flatnonzero((shared >= MOSTLY * whole) & (whole > 0))
            if len(told) > 1:
                pace = np.maximum(measured[:, told], 1e-12) / whole[told]
                usual = np.argsort(np.median(pace, axis=0))[(len(told) - 1) // 2]
                excess = steady_excess(pace / pace[:, [usual]], _SLOW_BESIDE_PLAN)
                factors[told] = np.minimum(factors[told], excess)
        return factors

    def _by_chunk(self, by_stage: np.ndarray) -> np.ndarray:
        return by_stage[self.placement, self.plan.layout.schedule.local_indices]

    @cached_property
    def _healthy_s(self) -> np.ndarray:
        # A drift that all ranks share is taken out first, or it would pick each stage's median.
        pace = np.median(self.stage_s / np.maximum(np.median(self.stage_s, axis=0), 1e-12), axis=1)
        level = self._usual_s / np.maximum(pace, 1e-12)[:, None, None, None]
        return self._by_chunk(np.median(level, axis=0) / self.whole_stage[:, None, None])

    @cached_property
    def _with_tp(self) -> np.ndarray:
        """The factor by which tp's collectives lengthen each stage's actions. It is taken from the
        rank that spends least time in them, since the others also wait for that rank."""
        tp_s = np.median([sample.tp_s for sample in self.samples], axis=0)
        work_s = np.median(self.stage_s, axis=0) * self.plan.layout.schedule.microbatches
        return 1 + tp_s.reshape(self.mesh.pp, -1).min(axis=1) / np.maximum(work_s, 1e-12)

    def chunks_s(self, factors: np.ndarray | float = 1.0) -> np.ndarray:
        """Each chunk's F, I and W on a healthy device, times its stage's factor."""
        return self._healthy_s * (self._with_tp * factors)[self.placement, None]

    def replica_chunks_s(self, replica: int) -> np.ndarray:
        """Each chunk's F, I and W as one replica ran them."""
        peers = self._work_s[:, :, replica * self.mesh.tp : (replica + 1) * self.mesh.tp]
        slowest = np.median(peers.max(axis=2), axis=0)
        return self._by_chunk(slowest * self._with_tp[:, None, None])

    @cached_property
    def replica_spans_s(self) -> np.ndarray:
        """The length of the pipeline's span, by step and replica."""
        spans = np.stack([sample.span_s for sample in self.samples])
        return spans.reshape(-1, self.mesh.pp, self.mesh.dp, self.mesh.tp).max(axis=(1, 3))

    @cached_property
    def delays_s(self) -> dict[StagePair, float]:
        """For each link of the first replica, the delay that three steps in four reach."""
        pairs = sorted({pair for sample in self.samples for pair in sample.delays_s})
        return {
            pair: float(np.quantile([s.delays_s.get(pair, 0.0) for s in self.samples], 0.25))
            for pair in pairs
        }

    @cached_property
    def measured(self) -> Measured:
        units = attribute(self.model, self.plan, self._healthy_s)
        size = self.plan.layout.micro_batch_size
        return Measured(units, tuple(self.slowness.tolist()), size, self.mesh.tp)
