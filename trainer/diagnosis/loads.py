"""How much work a step was, beside the one that the plan's times are for.

Steps of examples differ in their tokens and in their number of microbatches. The metrics and the
findings allow for that with the figures from here.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.models.blocks.block import TreeSize
from trainer.models.units import ModelSpec
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.workload import microbatch
from trainer.planning.plan import Plan
from trainer.schedule.records import MicrobatchSize, StepRecord

_LIGHTEST = 0.01  # of the planned microbatch. Even one that holds only rounding takes time


class StepLoad(NamedTuple):
    microbatches: int  # of each replica
    chunks: np.ndarray  # by replica and chunk: the work, in planned microbatches
    stages: np.ndarray  # the same by stage and replica
    span: float  # how many times the planned span it should take, if its microbatches were even
    transfer: float  # the mean size of its transfers over the planned one


class Loads:
    def __init__(self, config: Config, model: ModelSpec, plan: Plan) -> None:
        self._config = config
        self._model = model
        self._plan = plan
        layout = plan.layout
        count = layout.schedule.microbatches
        chunks = np.full((layout.mesh.dp, len(layout.schedule.placement)), float(count))
        stages = np.full((layout.mesh.pp, layout.mesh.dp), float(count))
        self._as_planned = StepLoad(count, chunks, stages, 1.0, 1.0)

    def of(self, record: StepRecord) -> StepLoad:
        sizes = np.array([load.microbatch_sizes for load in record.loads], float)
        if not (self._plan.steps and sizes.size):
            return self._as_planned
        count = sizes.shape[1]
        growth = sizes / np.maximum(self._typical, 1) - 1
        chunks = np.maximum(1 + growth @ self._elasticity, _LIGHTEST).sum(axis=1)
        stages_s = self._chunks_s.sum(axis=1)
        stages = self._chunks_s @ chunks.T / stages_s[:, None]
        # A pipeline fills and drains in the time of so many microbatches, however many follow.
        planned_s = self._even_span_s
        idle = max(0.0, planned_s / stages_s.max() - self._as_planned.microbatches)
        busiest_s = float((stages.mean(axis=1) * stages_s).max())
        span = busiest_s * (1 + idle / count) / planned_s
        return StepLoad(count, chunks, stages, span, 1 + float(growth[..., 0].mean()))

    def planned_step_s(self, load: StepLoad) -> float:
        """Return what the plan expects of a step with this load."""
        predicted = self._plan.predicted
        return predicted.step_s + predicted.span_s * (load.span - 1)

    @cached_property
    def _typical(self) -> np.ndarray:
        assert self._plan.steps
        return np.array(
            [getattr(self._plan.steps.typical, name) for name in MicrobatchSize._fields]
        )

    @cached_property
    def _even_span_s(self) -> float:
        return self._plan.timeline().span_s

    @cached_property
    def _chunks_s(self) -> np.ndarray:
        """The planned time of a microbatch by stage and chunk, which is 0 for others' chunks."""
        placement = self._plan.layout.schedule.placement
        holds = np.arange(self._plan.layout.mesh.pp)[:, None] == placement
        return holds * np.maximum(np.sum(self._plan.chunk_costs, axis=1), 1e-12)

    @cached_property
    def _elasticity(self) -> np.ndarray:
        """By a microbatch's size and by chunk: the share of its time that follows that size.

        The hardware's rates give that for each unit, and the plan's times weigh the units.
        """
        plan = self._plan
        assert plan.steps
        typical = plan.steps.typical
        doubled = [
            self._units_s(typical._replace(**{name: 2 * getattr(typical, name)}))
            for name in MicrobatchSize._fields
        ]
        shares = np.array(doubled) / self._units_s(typical) - 1
        weights = np.array([max(unit.whole_s, 1e-12) for unit in plan.unit_costs])
        starts = plan.layout.bounds[:-1]
        return np.add.reduceat(shares * weights, starts, axis=1) / np.add.reduceat(weights, starts)

    def _units_s(self, size: TreeSize) -> np.ndarray:
        batch = microbatch(self._config, self._model, self._plan.layout.mesh, 1).holding(size)
        costs = analytic_profile(self._config, self._model, batch).units
        return np.array([max(costs[unit.cost_key].whole_s, 1e-12) for unit in self._model.units])
