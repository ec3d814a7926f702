"""Sets each part of a step against the plan, for a run that is evenly slower than predicted."""

from typing import NamedTuple

import numpy as np

from trainer.console.wording import seconds
from trainer.diagnosis.advice import FREE_A_CORE
from trainer.diagnosis.evidence import Evidence

_CHECK_NETWORK = "Check the network with `stagewise doctor`."
_CHECK_DEVICES = "Check the devices with `stagewise doctor`."


class StepPart(NamedTuple):
    name: str
    planned_s: float
    measured_s: float
    advice: str


def against_plan(evidence: Evidence) -> str:
    planned_s = evidence.plan.predicted.step_s
    return f"A step takes {seconds(evidence.step_s)}, where the plan expects {seconds(planned_s)}."


def most_grown(evidence: Evidence) -> StepPart:
    """The parts are those of the step's critical path, so the first includes the bubble."""
    plan = evidence.plan
    mesh = evidence.mesh
    slowness = evidence.rated * evidence.slowness
    simulated_s = evidence.span_s(evidence.chunks_s(slowness))
    work_s = evidence.span_s(evidence.chunks_s(slowness / evidence.with_exchanges))
    span_s = float(np.median(evidence.replica_spans_s.max(axis=1)))
    core_s = evidence.core_wait.max() * evidence.step_s
    planned_span_s = planned_work_s = plan.predicted.span_s
    if mesh.tp * mesh.cp * mesh.ep > 1:
        alone_s = (evidence.planned_s * evidence.rated).sum()
        planned_work_s *= min(1.0, alone_s / sum(stage.work_s for stage in plan.stages))
    on_work = _CHECK_DEVICES
    if plan.costs == "analytic":
        on_work = f"The plan rests on the hardware's rates, not on a profile. {on_work}"
    parts = [
        StepPart("the forward and backward work", planned_work_s, work_s, on_work),
        StepPart(
            "the time in exchanges within a stage",
            planned_span_s - planned_work_s,
            simulated_s - work_s,
            _CHECK_NETWORK,
        ),
        StepPart("the waiting for a core", 0.0, core_s, FREE_A_CORE),
        StepPart("the waiting between actions", 0.0, span_s - simulated_s - core_s, _CHECK_NETWORK),
        StepPart(
            "the summing of gradients",
            max(stage.reduce_s for stage in plan.stages),
            evidence.times_s("reduce_s").max(),
            _CHECK_NETWORK,
        ),
        StepPart(
            "the optimizer's update",
            max(stage.optimizer_s for stage in plan.stages),
            evidence.times_s("optimizer_s").max(),
            _CHECK_DEVICES,
        ),
    ]
    rest = StepPart(
        "the time between steps",
        max(0.0, plan.predicted.step_s - sum(part.planned_s for part in parts)),
        evidence.step_s - evidence.times_s("data_s").max() - sum(p.measured_s for p in parts),
        "Check the disk of run.dir, and the network between the hosts.",
    )
    return max(*parts, rest, key=lambda part: part.measured_s - part.planned_s)
