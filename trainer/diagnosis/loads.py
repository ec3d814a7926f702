"""How much work a step was, beside the one that the plan's times are for.

Steps of examples differ in their tokens and in their number of microbatches. The metrics and the
findings allow for that with the figures from here.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.planning.costs.analytic import tree_flops
from trainer.planning.costs.workload import Workload
from trainer.planning.plan import Plan
from trainer.planning.steps.batching import varying_sizes
from trainer.schedule.records import StepRecord

_LIGHTEST = 0.01  # of the planned microbatch. Even one that holds only rounding takes time


class StepLoad(NamedTuple):
    microbatches: int  # of each replica
    chunks: np.ndarray  # by replica and chunk: the work, in planned microbatches
    stages: np.ndarray  # the same by stage and replica
    span: float = 1.0  # times the planned span, if its microbatches were as even as the plan's
    # The mean microbatch's tokens, pairs and targets, each over the planned one's.
    growth: tuple[float, ...] = (1.0, 1.0, 1.0)


class Loads:
    def __init__(self, config: Config, model: ModelSpec, plan: Plan) -> None:
        self._config = config
        self._model = model
        self._plan = plan
        layout = plan.layout
        count = layout.schedule.microbatches
        chunks = np.full((layout.mesh.dp, len(layout.schedule.placement)), float(count))
        stages = np.full((layout.mesh.pp, layout.mesh.dp), float(count))
        self._planned = StepLoad(count, chunks, stages)

    def of(self, record: StepRecord) -> StepLoad:
        if not (self._plan.steps and record.loads):
            return self._planned
        sizes = np.array([load.microbatch_sizes for load in record.loads])
        count = sizes.shape[1]
        growth = sizes / varying_sizes(self._plan.steps.typical)
        chunks = np.maximum(1 + (growth - 1) @ self._slopes.T, _LIGHTEST).sum(axis=1)
        stages_s = self._chunks_s.sum(axis=1)
        stages = self._chunks_s @ chunks.T / stages_s[:, None]
        # A pipeline fills and drains in the time of so many microbatches, however many follow.
        idle = max(0.0, self._even_span_s / stages_s.max() - self._planned.microbatches)
        busiest_s = float((stages.mean(axis=1) * stages_s).max())
        span = busiest_s * (1 + idle / count) / self._even_span_s
        return StepLoad(count, chunks, stages, span, tuple(growth.mean(axis=(0, 1)).tolist()))

    def planned_step_s(self, load: StepLoad) -> float:
        """Return what the plan expects of a step with this load."""
        predicted = self._plan.predicted
        return predicted.step_s + predicted.span_s * (load.span - 1)

    def flops_ratio(self, load: StepLoad) -> float:
        """Return the FLOPs of a step with this load over those of the planned step."""
        if not self._plan.steps:
            return 1.0
        typical = self._plan.steps.typical
        tokens, pairs, targets = (varying_sizes(typical) * load.growth).tolist()
        mean = typical._replace(tokens=tokens, pairs=pairs, targets=targets)
        flops, planned = (
            tree_flops(self._model, self._config.data.seq_len, size) for size in (mean, typical)
        )
        return load.microbatches * flops / (self._planned.microbatches * planned)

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
    def _slopes(self) -> np.ndarray:
        """By chunk: the share of its time that twice the tokens, pairs or targets would add."""
        plan = self._plan
        bounds = np.array(plan.layout.bounds)
        added_s = Workload.of_plan(self._config, self._model, plan).slopes_s(bounds).sum(axis=1)
        whole_s = np.add.reduceat([unit.whole_s for unit in plan.unit_costs], bounds[:-1])
        return added_s / np.maximum(whole_s, 1e-12)[:, None]
