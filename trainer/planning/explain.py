"""Why the winner won, and what holds it back."""

import math
from statistics import fmean

from trainer.planning.hardware import GIB
from trainer.planning.options import Option
from trainer.planning.plan import Alternative, Plan
from trainer.planning.search import SearchResult
from trainer.planning.trial import Candidate
from trainer.planning.workload import Workload

_RUNNERS_UP = 6
_WORTH_NAMING, _LARGE_BUBBLE = 0.005, 0.25
_FILLING = 4  # microbatches per stage, which keep even 1F1B's bubble under a fifth


def size(gib: float) -> str:
    for unit, count in (("GiB", gib), ("MiB", gib * 2**10), ("KiB", gib * 2**20)):
        if count >= 1:
            return f"{count:.{2 if count < 10 else 1}f} {unit}"
    return f"{gib * GIB:.0f} B"


def step_parts(candidate: Candidate) -> dict[str, float]:
    """The step in seconds, by cause."""
    work, loads = candidate.trial.workload, candidate.loads
    count, span_s = candidate.trial.schedule.microbatches, max(candidate.ends_s)
    busy_s = count * fmean(load.work_s for load in loads)
    recompute_s = count * fmean(sum(s.extra_s for s in load.stashes) for load in loads)
    talk_s = count * work.collectives_s / len(loads)
    update_s = max(load.optimizer_s for load in loads)
    return {
        "arithmetic": busy_s - recompute_s - talk_s,
        "the bubble": span_s - count * candidate.slowest_s,
        "uneven stages": count * candidate.slowest_s - busy_s,
        "recomputation": recompute_s,
        "tensor-parallel collectives": talk_s,
        "gradient reduction": candidate.step_s - span_s - update_s,
        "the optimizer": update_s,
    }


def limit(candidate: Candidate) -> str:
    parts = step_parts(candidate)
    losses = sorted(list(parts.items())[1:], key=lambda part: -part[1])
    named = [
        f"{seconds / candidate.step_s:.1%} to {cause}"
        for cause, seconds in losses
        if seconds > _WORTH_NAMING * candidate.step_s
    ]
    if not named:
        return "Only arithmetic limits the step."
    starved = parts["the bubble"] > _LARGE_BUBBLE * candidate.step_s
    return f"The step loses {', '.join(named)}.{_larger_batch(candidate) if starved else ''}"


def _larger_batch(candidate: Candidate) -> str:
    work, count = candidate.trial.workload, candidate.trial.schedule.microbatches
    each, enough = work.batch.sequences * work.mesh.dp, _FILLING * work.mesh.pp
    return (
        f" train.global_batch_size={count * each} leaves each pipeline {count} "
        f"microbatch{'es' * (count > 1)}; {enough * each} would fill it with {enough}."
    ) * (count < enough)


def lost_by(loser: Candidate, winner: Candidate, work_ratio: float = 1.0) -> str:
    """`work_ratio` is the winner's global batch over the loser's."""
    behind = loser.step_s * work_ratio / winner.step_s - 1 if winner.step_s else 0.0
    if behind < 0.0005:
        pace = f"{-behind:.1%} faster" if behind < -0.0005 else "as fast"
        return f"{pace}, but no simpler or smaller"
    ours, theirs = step_parts(winner), step_parts(loser)
    cause = max(ours, key=lambda part: theirs[part] * work_ratio - ours[part])
    return f"{behind:.1%} slower: {'more, smaller operations' if cause == 'arithmetic' else cause}"


def shortfall(candidate: Candidate) -> str:
    stage = max(range(len(candidate.loads)), key=lambda s: candidate.loads[s].peak_bytes)
    return f"stage {stage} is {size(candidate.excess_bytes / GIB)} over the budget"


def option_overrides(option: Option) -> tuple[str, ...]:
    return (
        f"schedule={option.schedule}",
        *([f"schedule.chunks={option.chunks}"] if option.chunks > 1 else []),
        f"train.micro_batch_size={option.micro_batch_size}",
    )


def runners_up(result: SearchResult, winner: Candidate) -> tuple[Alternative, ...]:
    """The best of each other schedule, and the winning schedule's next best."""
    schedule, work = winner.trial.schedule, winner.trial.workload
    chosen = Option(schedule.name, schedule.chunks, schedule.microbatches, work.batch.sequences)
    rows: dict[str, Alternative] = {}
    for option, other in sorted(result.tried.items(), key=lambda item: item[1].merit):
        if option != chosen and option.schedule not in rows:
            step_s = None if other.excess_bytes else other.step_s
            verdict = shortfall(other) if other.excess_bytes else lost_by(other, winner)
            rows[option.schedule] = Alternative(
                option_overrides(option), step_s, other.peak_bytes / GIB, verdict
            )
    for option, floor_s in sorted(result.floors_s.items(), key=lambda item: item[1]):
        if option.schedule not in rows and winner.step_s:
            behind = floor_s / winner.step_s - 1
            verdict = f"not simulated: {behind:+.1%} at best" if behind < math.inf else "too large"
            step_s = floor_s if behind < math.inf else None
            rows[option.schedule] = Alternative(option_overrides(option), step_s, None, verdict)
    return tuple(rows.values())[:_RUNNERS_UP]


def warnings(work: Workload) -> tuple[str, ...]:
    mesh, node = work.mesh, work.rates.devices_per_node
    if mesh.size > node and node % mesh.tp and work.config.hardware.device == "cuda":
        return (crossing(mesh.tp, node),)
    return ()


def crossing(tp: int, node: int) -> str:
    return (
        f"mesh.tp={tp} crosses nodes of {node} device{'s' * (node > 1)}, so every layer waits for "
        f"the network. Use a mesh.tp that divides {node}."
    )


def no_fit(plan: Plan, remedy: str) -> str:
    number, stage = max(enumerate(plan.stages), key=lambda pair: pair[1].memory_gib)
    state = stage.memory_gib - stage.activations_gib
    return (
        f"Nothing fits in memory.budget_gib={plan.budget_gib:.4g}. At best, stage {number} needs "
        f"{size(stage.memory_gib)} ({size(state)} for weights, gradients and optimizer state), "
        f"which is {size(stage.memory_gib - plan.budget_gib)} too much. "
        f"The smallest change that fits: {remedy}"
    )
