"""Orders the jobs of a sweep, or any runs, by their objective, their loss or their speed."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer import console
from trainer.config import stored
from trainer.config.keys import Values, values_of
from trainer.config.overrides import key_of
from trainer.errors import InputError
from trainer.report.objective import (
    HELD_OUT_ACCURACY,
    HELD_OUT_LOSS,
    SPEED,
    TRAINING_LOSS,
    default_objective,
    differing,
    loss_caveats,
    varied_in,
)
from trainer.report.page import points
from trainer.runs.files import CONFIG, Json
from trainer.runs.run import Run, read_run

UNLISTED = ("losses", "asked", "config", "results")  # a job's fields that no output lists
_SHOWN = (SPEED, "train/step_s", "pipeline/idle_fraction", "pipeline/imbalance", "train/loss")
_RESULTS = (HELD_OUT_LOSS, HELD_OUT_ACCURACY, TRAINING_LOSS)  # a job's default objectives
_HIGHEST_FIRST = re.compile(r".*(_per_s|/mfu|accuracy|utilization(_max)?)")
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
    if ranked_by(jobs) == SPEED:
        _take_default_objective(cells, jobs)
    metric = ranked_by(jobs)
    figure = SPEED if metric == SPEED else "objective_value"
    ranked = [job for job in jobs if _is_sound(job) and job[figure] is not None]
    ranked.sort(key=lambda job: job[figure], reverse=highest_first(metric))
    for rank, job in enumerate(ranked, 1):
        job["rank"] = rank
    others = [job for job in jobs if not job["rank"]]
    for job in filter(_is_sound, others):
        job["reason"] = job["reason"] or f"Its summary has no {metric}, so it is not ranked."
    for job in jobs:
        if HELD_OUT_LOSS not in (metric, job["asked"]):
            job["losses"].pop(HELD_OUT_LOSS, None)
    _leave_out_exploded_points(jobs)
    return ranked + sorted(others, key=lambda job: job["status"] == "skipped")


def ranked_by(jobs: Sequence[Json]) -> str:
    """The objective that the completed jobs share, if any of them measured it."""
    sound = list(filter(_is_sound, jobs))
    names = {job["objective"] for job in sound}
    measured = any(job["objective_value"] is not None for job in sound)
    return names.pop() if len(names) == 1 and measured else SPEED


def highest_first(metric: str) -> bool:
    """More is better for rates and accuracies, and less for losses, times and all the rest."""
    return bool(_HIGHEST_FIRST.fullmatch(metric))


def caveats(jobs: Sequence[Json]) -> list[str]:
    metric = ranked_by(jobs)
    ranked = [job for job in jobs if job["rank"]]
    configs = [job["config"] for job in ranked if job["config"]]
    notes = [] if _compares_batches(metric, ranked) else batch_caveats(jobs)
    if metric.endswith("/loss"):
        notes += loss_caveats(metric, configs)
    if unused := {job["asked"] for job in ranked} - {"", metric}:
        notes.append(
            f"Warning: the jobs are ranked by {'tokens per second' if metric == SPEED else metric}"
            f", because they do not all have the same run.objective ({', '.join(sorted(unused))}), "
            "or none of them measured it."
        )
    return notes


def batch_caveats(jobs: Sequence[Json]) -> list[str]:
    """`jobs` may also be planned ones."""
    sizes = sorted({job["global_batch_size"] for job in jobs if job["rank"]} - {None})
    if len(sizes) < 2:
        return []
    return [
        f"Warning: the jobs' global batches differ ({', '.join(map(str, sizes))}), so they do "
        "not train alike and their losses do not compare. Set train.global_batch_size, or to "
        "compare batch sizes, set train.tokens and hold data out."
    ]


def _compares_batches(metric: str, jobs: Sequence[Json]) -> bool:
    """Batch sizes compare by the held-out loss after the same amount of data."""
    configs = [job["config"] for job in jobs]
    is_by_data = all(config.get("train.tokens") or config.get("train.epochs") for config in configs)
    is_alike = not differing(configs) & {"train.tokens", "train.epochs"}
    return metric.startswith("eval/") and is_by_data and is_alike


def _take_default_objective(cells: Sequence[Cell], jobs: Sequence[Json]) -> None:
    """Give all jobs a loss as their objective, unless speed is asked for or is all that differs."""
    sound = list(filter(_is_sound, jobs))
    if all(job["asked"] == SPEED for job in sound):
        return
    emulated = any(job["emulated"] for job in sound)
    measured = [name for name in _RESULTS if all(name in job["results"] for job in sound)]
    metric = default_objective(_varied(cells, jobs), emulated, measured)
    if metric != SPEED:
        for job in jobs:
            job.update(objective=metric, objective_value=job["results"].get(metric))


def _varied(cells: Sequence[Cell], jobs: Sequence[Json]) -> set[str]:
    """One sweep is judged by its overrides, as its sweeper's objective was. Other runs are judged
    by their configs, and so are experiments, which may set any key."""
    given = [{key_of(word): word for word in cell.overrides if "=" in word} for cell in cells]
    swept = differing(given) if len(given) > 1 else set(given[0])
    is_listed = all(cell.overrides != (str(cell.folder),) for cell in cells)
    homes = {cell.folder.parent for cell in cells if cell.folder}
    if is_listed and len(homes) == 1 and "experiment" not in swept:
        return swept
    return varied_in([job["config"] for job in jobs if job["config"]])


def _is_sound(job: Json) -> bool:
    return job["status"] == "completed" and not job["diverged"]


def _job(cell: Cell) -> Json:
    run = read_run(cell.folder) if cell.folder and cell.status != "skipped" else None
    summary, stages = (run.summary, run.stages) if run else ({}, [])
    reason = cell.reason or summary.get("cause")
    config = _config(cell)
    # A sweep's latest call decides, since a new objective does not make its jobs run again.
    objective = (config.get("run.objective") or "") if cell.objective is None else cell.objective
    curves = run.history.curves if run else {}
    losses = (HELD_OUT_LOSS, TRAINING_LOSS)
    drawn = dict.fromkeys(name for name in (objective, *losses) if name.endswith("/loss"))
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
        "asked": objective,
        "config": config,
        "results": {name: summary[name] for name in _RESULTS if name in summary},
    }


def _config(cell: Cell) -> Values:
    if cell.folder:
        with contextlib.suppress(InputError):  # a folder may be passed on without its config
            return values_of(stored.load(cell.folder / CONFIG))
    return {}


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
