"""What the recent steps measured, as medians that a noisy step or two cannot move."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import median

import numpy as np

from trainer.diagnosis.sample import Sample, StagePair
from trainer.models.units import ModelSpec
from trainer.planning.costs.measured import (
    MOSTLY,
    Measured,
    attribute,
    comparable_units,
    predicted_s,
)
from trainer.planning.plan import Plan
from trainer.schedule.actions import ChunkCost
from trainer.schedule.graph import Graph

_SLOW_BESIDE_PEERS = 0.10
_SLOW_BESIDE_PLAN = 0.12  # more, since this comparison rests on predicted costs
_SLOW_BESIDE_PROFILE = 0.25  # more again, for units that no other stage runs
_TELLING_WORK = 0.25  # of the mean stage's. With less, fixed costs hide a device's speed
_CROWDED = 0.20  # the share of a step that a rank may wait for a core


def steady_excess(ratios: np.ndarray, least: float) -> np.ndarray:
    """Return the median ratio over steps (axis 0) where the excess is steady, and 1 elsewhere.

    It is steady if the median exceeds 1 by `least`, and three steps in four by half as much.
    """
    middle = np.median(ratios, axis=0)
    often = (ratios >= 1 + least / 2).mean(axis=0)
    return np.where((middle >= 1 + least) & (often >= 0.75), middle, 1.0)


def _beside_usual(pace: np.ndarray, least: float) -> np.ndarray:
    """Return each stage's steady excess over the lower median. `pace` is by step and stage."""
    usual = np.argsort(np.median(pace, axis=0))[(pace.shape[1] - 1) // 2]
    return steady_excess(pace / pace[:, [usual]], least)


class Evidence:
    """A healthy device is one of the kind that the plan's unit costs are for, at its usual pace."""

    def __init__(
        self,
        model: ModelSpec,
        plan: Plan,
        graph: Graph,
        samples: Sequence[Sample],
        hosts: Sequence[str],
        on_gpus: bool,
    ) -> None:
        self.model = model
        self.plan = plan
        self.samples = samples
        self.hosts = hosts
        self.mesh = plan.layout.mesh
        self.placement = list(plan.layout.schedule.placement)
        self.graph = graph
        self.rated = np.array(plan.rated or [1.0] * self.mesh.pp)
        self._unit_stages = np.repeat(self.placement, np.diff(plan.layout.bounds))
        self.step_s = float(np.median([sample.step_s for sample in samples]))
        self._on_gpus = on_gpus
        waits_s = self.times_s("core_wait_s").ravel()
        if on_gpus:  # a GPU works through its queue meanwhile, so only an overrun can be the wait's
            waits_s = np.minimum(waits_s, max(0.0, self.step_s - plan.predicted.step_s))
        self.core_wait = waits_s / self.step_s  # by rank
        self.crowded = self.core_wait >= _CROWDED
        work_s = np.stack([each.work_s * self._on_a_core(each)[:, None, None] for each in samples])
        # By step, stage, rank of that stage, chunk of that stage, and F, I or W.
        self._work_s = work_s.reshape(len(samples), self.mesh.pp, -1, *work_s.shape[2:])
        self._work_s /= self.rated[:, None, None, None]
        totals = np.maximum(self._work_s.sum(axis=(3, 4)), 1e-12)
        self.fastest_s = np.median(totals, axis=0).min(axis=1)  # by stage
        # The lower median of a stage's ranks stands for a healthy one. The fastest does where it
        # is clearly faster, unless the median is known to keep to the plan.
        order = np.argsort(np.median(totals, axis=0), axis=1)
        stages = np.arange(self.mesh.pp)
        fastest = order[:, 0]
        middle = order[:, (totals.shape[2] - 1) // 2]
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
        self.slowness = self.slow.max(axis=1)  # beyond what the kind of device explains
        # By step and stage: a healthy device's work on one microbatch.
        self.stage_s = self._usual_s.sum(axis=(2, 3)) / self.whole_stage

    def stage_hosts(self, stage: int) -> list[str]:
        return list(dict.fromkeys(self.hosts[rank] for rank in self.mesh.stage_ranks(stage)))

    def times_s(self, name: str) -> np.ndarray:
        """Return the median of one of a RankStep's times, by stage and rank of that stage."""
        return np.median([s.ranks[name] for s in self.samples], axis=0).reshape(self.mesh.pp, -1)

    def _on_a_core(self, sample: Sample) -> np.ndarray:
        """Return the share of each rank's work that was not a short wait for a core.

        A crowded rank keeps its waits, so that new cuts can allow for them. An emulated layer
        sleeps, and makes up for waking late. A GPU's work is timed on the GPU.
        """
        times = sample.ranks
        waited = times["core_wait_s"] / np.maximum(times["step_s"] - times["wait_s"], 1e-12)
        delays_work = self.model.backend.computes and not self._on_gpus
        return 1 - np.minimum(waited, 0.5) * ~self.crowded * delays_work

    @cached_property
    def planned_s(self) -> np.ndarray:
        """Each stage's work on one microbatch, as its units' costs predict it."""
        units_s = predicted_s(self.plan).sum(axis=1)
        return np.maximum(np.bincount(self._unit_stages, units_s, self.mesh.pp), 1e-12)

    @cached_property
    def allowed(self) -> np.ndarray:
        """How much of each stage's slowness is no news: what its kind of device explains, and what
        the cuts make up for by giving it less work than the others."""
        usual = np.maximum(np.median(self.stage_s, axis=0) * self.rated, 1e-12)
        allowed = self.rated.copy()
        for stage in np.flatnonzero(self.slowness > 1) if self.mesh.pp > 1 else ():
            relief = np.median(np.delete(usual, stage)) / usual[stage]
            allowed[stage] *= np.clip(relief, 1, self.slowness[stage])
        return allowed

    def span_s(self, chunks_s: np.ndarray, transfer_s: Sequence[float] = ()) -> float:
        """Simulate the run's own schedule with these times."""
        costs = [ChunkCost(*times) for times in chunks_s.tolist()]
        return self.graph.span_s(costs, transfer_s or self.plan.transfer_s)

    def even_span_s(self, factors: np.ndarray) -> float:
        """Simulate devices that are this slow, with work shared so that all take equally long."""
        work_s = np.maximum(np.median(self.stage_s, axis=0), 1e-12)
        even = self.chunks_s(work_s.sum() / (1 / factors).sum() / work_s)
        return min(map(self.span_s, (even, np.broadcast_to(even.mean(axis=0), even.shape))))

    def _beside_plan(self, usual_s: np.ndarray) -> np.ndarray:
        """How much slower all of a stage's devices are than the other stages', given what its
        units should cost, or inf if that cannot be told. Forward and backward must agree."""
        layout = self.plan.layout
        stages = self.mesh.pp
        units_s = predicted_s(self.plan)
        owner = self._unit_stages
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
                factors[told] = np.minimum(factors[told], _beside_usual(pace, _SLOW_BESIDE_PLAN))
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
    def with_exchanges(self) -> np.ndarray:
        """The factor by which tp, cp and ep lengthen each stage's actions. It is taken from the
        rank that spends least time in them, since the others also wait for that rank."""
        exchanges_s = np.sum([self.times_s(name) for name in ("tp_s", "cp_s", "ep_s")], axis=0)
        work_s = np.median(self.stage_s, axis=0) * self.plan.layout.schedule.microbatches
        return 1 + exchanges_s.min(axis=1) / np.maximum(work_s * self.rated, 1e-12)

    def chunks_s(self, factors: np.ndarray | float = 1.0) -> np.ndarray:
        """Each chunk's F, I and W on a healthy device, times its stage's factor."""
        return self._healthy_s * (self.with_exchanges * factors)[self.placement, None]

    def replica_chunks_s(self, replica: int) -> np.ndarray:
        """Each chunk's F, I and W as one replica ran them."""
        size = self.mesh.cp * self.mesh.tp
        peers = self._work_s[:, :, replica * size : (replica + 1) * size]
        slowest = np.median(peers.max(axis=2), axis=0)
        return self._by_chunk(slowest * (self.with_exchanges * self.rated)[:, None, None])

    @cached_property
    def replica_spans_s(self) -> np.ndarray:
        """The length of the pipeline's span, by step and replica."""
        spans = np.stack([sample.ranks["span_s"] for sample in self.samples])
        return spans.reshape(len(spans), self.mesh.pp, self.mesh.dp, -1).max(axis=(1, 3))

    @cached_property
    def delays_s(self) -> dict[StagePair, float]:
        """For each link of the first replica, the delay that three steps in four reach."""
        pairs = sorted({pair for sample in self.samples for pair in sample.delays_s})
        return {
            pair: float(np.quantile([s.delays_s.get(pair, 0.0) for s in self.samples], 0.25))
            for pair in pairs
        }

    def busy_s(self, pair: StagePair) -> float:
        """The most that a link's delay can owe to its rate."""
        gaps_s = [sample.gaps_s.get(pair, math.inf) for sample in self.samples]
        return min(self.delays_s[pair], median(gaps_s))

    @cached_property
    def _presumed(self) -> np.ndarray:
        """The slowness of stages whose speed cannot be told, where they are far behind a profile.

        No finding blames a device for this. But new cuts come out right only if the layers that
        move there are taken to be slow too. A stage without layers, or with little work, is not
        compared: it often takes half or twice its profiled time, whatever its device's speed.
        """
        presumed = np.ones(self.mesh.pp)
        with_layers = np.unique(self._unit_stages[1:-1])
        told = with_layers[self.planned_s[with_layers] >= _TELLING_WORK * self.planned_s.mean()]
        if self.plan.costs in ("profiled", "measured") and len(told) > 1:
            pace = np.maximum(self.stage_s[:, told], 1e-12) / self.planned_s[told]
            presumed[told] = _beside_usual(pace, _SLOW_BESIDE_PROFILE)
        return np.where(self.speed_known, 1.0, presumed)

    @cached_property
    def measured(self) -> Measured:
        healthy_s = self._healthy_s / self._presumed[self.placement, None]
        slowness = tuple((self.rated * self.slowness * self._presumed).tolist())
        layout = self.plan.layout
        units = attribute(self.model, self.plan, healthy_s)
        lends = bool(layout.schedule.lead.trunks)
        return Measured(units, slowness, layout.mean_microbatch_size, self.mesh.tp, lends)
