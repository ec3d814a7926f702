"""Shows the ranked jobs of a sweep, or any runs, as a table, a CSV file and a page."""

import csv
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer import console
from trainer.console import wording
from trainer.errors import InputError
from trainer.report.objective import SPEED
from trainer.report.page import render
from trainer.report.ranking import Cell, caveats, highest_first, ranked_by, ranking
from trainer.report.terminal import table
from trainer.runs.files import REPORT, SWEEP, Json, read_json, write_json, write_text

TABLE = "sweep.csv"
COLUMNS = {
    "train/tokens_per_s": ("tokens/s", wording.whole),
    "train/step_s": ("step", wording.seconds),
    "pipeline/idle_fraction": ("idle", wording.percent),
    "pipeline/imbalance": ("imbalance", wording.percent),
    "peak_memory_gib": ("peak memory", wording.memory),
    "train/loss": ("loss", wording.loss),
}
_CSV = (
    *("rank", "job", "status", *COLUMNS, "global_batch_size", "emulated", "reason", "folder"),
    *("objective", "objective_value", "diverged"),
)


def write_sweep(folder: Path, cells: Sequence[Cell]) -> None:
    stored = [
        vars(cell) | {"folder": cell.folder and os.path.relpath(cell.folder, folder)}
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
        Cell(
            tuple(cell["overrides"]),
            cell["status"],
            cell["folder"] and folder / cell["folder"],
            cell["reason"],
            cell.get("objective"),
        )
        for cell in stored["cells"]
    ]


def _columns(metric: str) -> dict[str, tuple[str, Callable[[float | None], str]]]:
    """The objective comes first, unless it has a column anyway."""
    if metric in COLUMNS:
        return dict(COLUMNS)
    put = wording.loss if metric.endswith("loss") else wording.figure
    return {"objective_value": (metric, put), **COLUMNS}


def _order(metric: str) -> str:
    if metric == SPEED:
        return "Ranked by tokens per second"
    return f"Ranked by {metric}, {'highest' if highest_first(metric) else 'lowest'} first"


def show_ranking(jobs: Sequence[Json]) -> None:
    metric = ranked_by(jobs)
    columns = _columns(metric)
    rows = [
        (
            str(job["rank"] or ""),
            job["job"],
            *(put(job[name]) for name, (_, put) in columns.items()),
            job["status"] + "".join(f" ({mark})" for mark in ("diverged", "emulated") if job[mark]),
        )
        for job in jobs
    ]
    header = ("#", "job", *(title for title, _ in columns.values()), "status")
    if metric != SPEED:
        console.say(f"\n{_order(metric)}:")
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
    metric = ranked_by(jobs)
    return render(
        "comparison.html",
        title=title,
        jobs=_seen_from(home, jobs),
        order=_order(metric),
        by_speed=metric == SPEED,
        columns=_columns(metric),
        caveats=caveats(jobs),
        charts=_charts(jobs),
    )


def _charts(jobs: Sequence[Json]) -> list[Json]:
    """One chart for each loss, with a line for each job that has it."""
    lines: dict[str, list[Json]] = {}
    for job in jobs:
        label = job["job"] + " (diverged)" * job["diverged"]
        for name, points in job["losses"].items():
            if points:
                lines.setdefault(name, []).append({"label": label, "points": points})
    return [{"title": name, "resumes": [], "lines": drawn} for name, drawn in lines.items()]


def _seen_from(home: Path, jobs: Sequence[Json]) -> list[Json]:
    return [
        {**job, "folder": job["folder"] and os.path.relpath(job["folder"], home)} for job in jobs
    ]


def _as_text(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
