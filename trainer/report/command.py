"""`stagewise report`: explains one run, or compares several or a sweep."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.errors import InputError
from trainer.report import sweep
from trainer.report.page import run_page
from trainer.report.ranking import UNLISTED
from trainer.report.terminal import printable, show_run
from trainer.runs.files import CONFIG, FORMAT, REPORT, RUNNING, SUMMARY, Json, write_text
from trainer.runs.history import METRICS
from trainer.runs.ownership import is_foreign
from trainer.runs.run import read_run, read_state

COMPARISON = "comparison.html"


def report(dirs: Sequence[str | Path], as_json: bool) -> int:
    folders = [Path(name).expanduser() for name in dirs]
    if not folders:
        raise InputError("Name the folder of a run or a sweep: stagewise report DIR...")
    one_run = len(folders) == 1 and _is_run(folders[0])
    try:
        result, page = _explain(folders[0], as_json) if one_run else _compare(folders, as_json)
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"The records in {', '.join(map(str, folders))} are not as Stagewise wrote them "
            f"({error!r}). Restore the JSON files that were edited."
        ) from None
    if as_json:
        console.say_json(result)
    elif page:
        console.say(f"Report: {page}")
    return 0


def _explain(folder: Path, quiet: bool) -> tuple[Json, Path | None]:
    run = read_run(folder)
    if lines := run.history.damaged_lines:
        more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
        console.tell(
            f"Warning: the report leaves out line {lines[0]}{more} of {folder / METRICS}. "
            "A row must be a JSON object with a step, and with a number or null for each metric."
        )
    if not quiet:
        show_run(run)
        if run.summary["cause"]:
            console.say(printable(f"Cause: {run.summary['cause']}"))
    return run.summary, _written(folder / REPORT, run_page(run))


def _compare(folders: Sequence[Path], quiet: bool) -> tuple[Json, Path | None]:
    jobs = sweep.ranking([cell for folder in folders for cell in _cells(folder)])
    if not quiet:
        sweep.show_ranking(jobs)
    if len(folders) == 1:
        _written(folders[0] / sweep.TABLE, sweep.as_csv(folders[0], jobs))
        path = folders[0] / REPORT
        title = folders[0].resolve().name
    else:
        path = Path(COMPARISON)
        title = f"{len(jobs)} runs"
    rows = [{key: value for key, value in job.items() if key not in UNLISTED} for job in jobs]
    result = {"format": FORMAT, "jobs": rows, "warnings": sweep.caveats(jobs)}
    return result, _written(path, sweep.as_page(path.parent, title, jobs))


def _cells(folder: Path) -> list[sweep.Cell]:
    """A sweep may have gone on since it last listed its jobs, so their own folders decide."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder of a run or a sweep.")
    cells = sweep.read_cells(folder)
    listed = {cell.folder for cell in cells}
    runs = [folder] if _is_run(folder) else sorted(filter(_is_run, folder.iterdir()))
    cells += [sweep.Cell((str(run),), "running", run) for run in runs if run not in listed]
    if not cells:
        raise InputError(
            f"{folder} holds no run: neither it nor a folder in it has a {SUMMARY} or {CONFIG}. "
            "Name a run.dir, by default outputs/<name>."
        )
    for n, cell in enumerate(cells):
        if cell.folder and (status := read_state(cell.folder).get("status")):
            cells[n] = cell if status == cell.status else replace(cell, status=status, reason=None)
    return cells


def _is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (SUMMARY, RUNNING, CONFIG))


def _written(path: Path, text: str) -> Path | None:
    """Write the file if possible. Someone else's folder may be read-only, which is no error."""
    if is_foreign(path):
        console.tell(f"Cannot write {path}: Stagewise did not write the file there. Move it away.")
        return None
    try:
        write_text(path, text)
    except OSError as error:
        console.tell(f"Cannot write {path}: {error.strerror}.")
        return None
    return path
