"""Orders the jobs of a sweep, or any runs, by their objective or else by their speed."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer import console
from trainer.config import stored
from trainer.errors import InputError
from trainer.report.page import points
from trainer.runs.files import CONFIG, Json
from trainer.runs.run import Run, read_run

SPEED = "train/tokens_per_s"
_SHOWN = (SPEED, "train/step_s", "pipeline/idle_fraction", "pipeline/imbalance", "train/loss")
_HIGHEST_FIRST = re.compile(r".*(_per_s|/mfu|utilization(_max)?)")
_DIVERGENCE = ("The run has diverged", "The loss or gradient was not finite")  # how causes begin
_UNTRAINED_LOSS = math.log(2**18)  # of a model with a very large vocabulary
_HEADROOM = 0.25  # the share by which a chart may pass the highest loss of the sound jobs
_POINTS = 200


@dataclass(frozen=True)
class Cell:
    """One job of a sweep."""

    overrides: tuple[str, ...]
    status: str  # completed, failed, stopped or skipped
    folder: Path | None = None
    reason: str | None = None  # why it was skipped, or failed
    objective: str | None = None  # "" if it has none; None leaves it to the run's own config


def ranking(cells: Sequence[Cell]) -> list[Json]:
    """The completed jobs, the best first, and then the others without a rank."""
    jobs = [_job(cell) for cell in cells]
    metric = ranked_by(jobs)
    figure = SPEED if metric == SPEED else "objective_value"
    ranked = [job for job in jobs if _is_sound(job) and job[figure] is not None]
    ranked.sort(key=lambda job: job[figure], reverse=highest_first(metric))
    for rank, job in enumerate(ranked, 1):
        job["rank"] = rank
    others = [job for job in jobs if not job["rank"]]
    for job in filter(_is_sound, others):
        job["reason"] = job["reason"] or f"Its summary has no {metric}, so it is not ranked."
    _leave_out_exploded_points(jobs)
    return ranked + sorted(others, key=lambda job: job["status"] == "skipped")


def ranked_by(jobs: Sequence[Json]) -> str:
    """The objective that the completed jobs share, if any of them measured it."""
    sound = list(filter(_is_sound, jobs))
    names = {job["objective"] for job in sound}
    measured = any(job["objective_value"] is not None for job in sound)
    return names.pop() if len(names) == 1 and measured else SPEED


def highest_first(metric: str) -> bool:
    """More is better for rates. Less is better for losses, times, memory and all the rest."""
    return bool(_HIGHEST_FIRST.fullmatch(metric))


def caveats(jobs: Sequence[Json]) -> list[str]:
    """`jobs` may also be planned ones, which have no objective."""
    notes = []
    ranked = [job for job in jobs if job["rank"]]
    if len(sizes := sorted({job["global_batch_size"] for job in ranked})) > 1:
        notes.append(
            f"Warning: the jobs' global batches differ ({', '.join(map(str, sizes))}), so they do "
            "not train alike and their losses do not compare. Set train.global_batch_size."
        )
    asked = {job.get("objective") or SPEED for job in ranked} - {SPEED}
    if asked and ranked_by(jobs) == SPEED:
        notes.append(
            f"Warning: the jobs are ranked by tokens per second, because they do not all have the "
            f"same run.objective ({', '.join(sorted(asked))}), or none of them measured it."
        )
    return notes


def _is_sound(job: Json) -> bool:
    return job["status"] == "completed" and not job["diverged"]


def _job(cell: Cell) -> Json:
    run = read_run(cell.folder) if cell.folder and cell.status != "skipped" else None
    summary, stages = (run.summary, run.stages) if run else ({}, [])
    reason = cell.reason or summary.get("cause")
    objective = _objective(cell)
    curves = run.history.curves if run else {}
    drawn = dict.fromkeys(name for name in (objective, "train/loss") if name.endswith("/loss"))
    return {
        "rank": None,
        "job": " ".join(cell.overrides) or summary.get("name", ""),
        "status": cell.status,
        **{name: summary.get(name) for name in _SHOWN},
        "peak_memory_gib": max((stage["peak_memory_gib"] for stage in stages), default=None),
        "global_batch_size": run.plan["global_batch_size"] if run and run.plan else None,
        "emulated": summary.get("emulated", False),
        "reason": reason and console.safe(reason),
        "folder": str(run.folder) if run else None,
        "objective": objective or None,
        "objective_value": summary.get(objective),
        "diverged": run is not None and has_diverged(run),
        "findings": summary.get("findings", []),
        "losses": {name: line for name in drawn if (line := points(curves.get(name), _POINTS))},
    }


def _objective(cell: Cell) -> str:
    """A sweep's latest call decides, since a new objective does not make its jobs run again."""
    if cell.objective is None and cell.folder:
        with contextlib.suppress(InputError):  # a folder may be passed on without its config
            return stored.load(cell.folder / CONFIG).run.objective or ""
    return cell.objective or ""


def has_diverged(run: Run) -> bool:
    """A run of version 0.1.0 stored no verdict, so its cause and its last loss are judged."""
    if "diverged" in run.summary:
        return run.summary["diverged"]
    if any(words in (run.summary["cause"] or "") for words in _DIVERGENCE):
        return True
    curve = run.history.curves.get("train/loss")
    if not (curve and curve.values):
        return False
    last_loss = run.summary.get("train/loss")  # None where it was not finite
    return last_loss is None or _is_exploded(last_loss, curve.values[0])


def _is_exploded(loss: float, first_loss: float) -> bool:
    return loss > 2 * max(first_loss, _UNTRAINED_LOSS)


def _leave_out_exploded_points(jobs: Sequence[Json]) -> None:
    """A chart spans all its points, so one huge loss would press the other curves flat."""
    for name in {name for job in jobs for name in job["losses"]}:
        having = [job for job in jobs if name in job["losses"]]
        sound_peaks = []
        for job in having:
            line = job["losses"][name]
            peak = max(max(values) for _, *values in line)
            if not (job["diverged"] or _is_exploded(peak, min(line[0][1:]))):
                sound_peaks.append(peak)
        highest = max(sound_peaks, default=math.inf)
        ceiling = highest + _HEADROOM * abs(highest)
        for job in having:
            job["losses"][name] = [at for at in job["losses"][name] if max(at[1:]) <= ceiling]
