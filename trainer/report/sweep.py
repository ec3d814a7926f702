"""Ranks the jobs of a sweep, or any runs, as a table, a CSV file and a page."""

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer import console
from trainer.console import wording
from trainer.errors import InputError
from trainer.report.page import points, render
from trainer.report.terminal import table
from trainer.runs.files import REPORT, SWEEP, Json, read_json, write_json, write_text
from trainer.runs.run import read_run

TABLE = "sweep.csv"
COLUMNS = {
    "train/tokens_per_s": ("tokens/s", wording.whole),
    "train/step_s": ("step", wording.seconds),
    "pipeline/idle_fraction": ("idle", wording.percent),
    "pipeline/imbalance": ("imbalance", wording.percent),
    "peak_memory_gib": ("peak memory", wording.memory),
    "train/loss": ("loss", wording.loss),
}
_CSV = ("rank", "job", "status", *COLUMNS, "global_batch_size", "emulated", "reason", "folder")


@dataclass(frozen=True)
class Cell:
    """One job of a sweep."""

    overrides: tuple[str, ...]
    status: str  # completed, failed, stopped or skipped
    folder: Path | None = None
    reason: str | None = None  # why it was skipped, or failed


def write_sweep(folder: Path, cells: Sequence[Cell]) -> None:
    stored = [
        {
            "overrides": cell.overrides,
            "status": cell.status,
            "folder": cell.folder and os.path.relpath(cell.folder, folder),
            "reason": cell.reason,
        }
        for cell in cells
    ]
    jobs = ranking(cells)
    show_ranking(jobs)  # first, so that a full disk does not cost the table
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / SWEEP, {"cells": stored})
    write_text(folder / TABLE, as_csv(folder, jobs))
    write_text(folder / REPORT, as_page(folder, folder.resolve().name, jobs))
    console.say(f"Table: {folder / TABLE}\nReport: {folder / REPORT}")


def read_cells(folder: Path) -> list[Cell]:
    stored = read_json(folder / SWEEP) or {"cells": []}
    for name in (cell["folder"] for cell in stored["cells"] if cell["folder"]):
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise InputError(
                f"{folder / SWEEP} lists {name}, which is outside the sweep's folder and is not "
                "opened. Delete that file to compare the runs that are in the folder."
            )
    return [
        Cell(tuple(c["overrides"]), c["status"], c["folder"] and folder / c["folder"], c["reason"])
        for c in stored["cells"]
    ]


def ranking(cells: Sequence[Cell]) -> list[Json]:
    """The completed jobs, fastest first, and then the others without a rank."""
    jobs = [_job(cell) for cell in cells]
    ranked = [job for job in jobs if job["status"] == "completed" and job["train/tokens_per_s"]]
    ranked.sort(key=lambda job: -job["train/tokens_per_s"])
    for rank, job in enumerate(ranked, 1):
        job["rank"] = rank
    others = [job for job in jobs if not job["rank"]]
    return ranked + sorted(others, key=lambda job: job["status"] == "skipped")


def caveats(jobs: Sequence[Json]) -> list[str]:
    notes = []
    if len(sizes := sorted({job["global_batch_size"] for job in jobs if job["rank"]})) > 1:
        notes.append(
            f"Warning: the jobs' global batches differ ({', '.join(map(str, sizes))}), so they do "
            "not train alike and their losses do not compare. Set train.global_batch_size."
        )
    return notes


def show_ranking(jobs: Sequence[Json]) -> None:
    rows = [
        (
            str(job["rank"] or ""),
            job["job"],
            *(put(job[name]) for name, (_, put) in COLUMNS.items()),
            job["status"] + (" (emulated)" if job["emulated"] else ""),
        )
        for job in jobs
    ]
    header = ("#", "job", *(title for title, _ in COLUMNS.values()), "status")
    console.say(f"\n{table(header, rows, left=('job', 'status'))}\n")
    for job in jobs:
        if job["reason"]:
            console.say(f"{job['job']} {job['status']}: {job['reason']}")
    for note in caveats(jobs):
        console.say(note)


def as_csv(home: Path, jobs: Sequence[Json]) -> str:
    text = io.StringIO()
    rows = ([_as_text(job[key]) for key in _CSV] for job in _seen_from(home, jobs))
    csv.writer(text).writerows([_CSV, *rows])
    return text.getvalue()


def as_page(home: Path, title: str, jobs: Sequence[Json]) -> str:
    jobs = _seen_from(home, jobs)
    return render("comparison.html", title=title, jobs=jobs, columns=COLUMNS, caveats=caveats(jobs))


def _seen_from(home: Path, jobs: Sequence[Json]) -> list[Json]:
    return [
        {**job, "folder": job["folder"] and os.path.relpath(job["folder"], home)} for job in jobs
    ]


def _job(cell: Cell) -> Json:
    run = read_run(cell.folder) if cell.folder and cell.status != "skipped" else None
    summary, stages = (run.summary, run.stages) if run else ({}, [])
    reason = cell.reason or summary.get("cause")
    return {
        "rank": None,
        "job": " ".join(cell.overrides) or summary.get("name", ""),
        "status": cell.status,
        **{name: summary.get(name) for name in COLUMNS},
        "peak_memory_gib": max((stage["peak_memory_gib"] for stage in stages), default=None),
        "global_batch_size": run.plan["global_batch_size"] if run and run.plan else None,
        "emulated": summary.get("emulated", False),
        "reason": reason and console.safe(reason),
        "folder": str(run.folder) if run else None,
        "findings": summary.get("findings", []),
        "losses": points(run.history.curves.get("train/loss"), 200) if run else [],
    }


def _as_text(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
