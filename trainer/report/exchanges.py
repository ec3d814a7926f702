"""The time that a stage's ranks spend in exchanges with each other.

It lies inside the actions, so a timeline and the plan count it as busy, and the metrics as idle.
"""

from statistics import fmean

from trainer.console.wording import percent
from trainer.runs.files import Json
from trainer.runs.run import Run

_AXES = ("tp", "cp", "ep")


def exchange_shares(run: Run) -> list[float]:
    """Return each stage's share of the span, or nothing where the mesh has no such axis."""
    mesh = run.plan["mesh"] if run.plan else {}
    parts = [f"{axis}_s" for axis in _AXES if mesh.get(axis, 1) > 1]
    return [_share(stage, parts) for stage in run.stages] if parts else []


def idle_causes(run: Run) -> str:
    """Return what is said beside the idle share."""
    ideal = f"ideal {percent(run.summary['pipeline/ideal_idle_fraction'])}"
    if not (shares := exchange_shares(run)):
        return ideal
    share = min(fmean(shares), run.summary["pipeline/idle_fraction"])  # both are from medians
    return f"{percent(share)} in exchanges, {ideal}"


def _share(stage: Json, parts: list[str]) -> float:
    work_s = stage["forward_s"] + stage["backward_s"] + stage["recompute_s"]
    exchanges_s = sum(stage.get(part, 0.0) for part in parts)
    utilization = stage["utilization"]
    return min(utilization * exchanges_s / work_s, 1 - utilization) if work_s else 0.0
