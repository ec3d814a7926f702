"""Ends a run's folder, from what is on disk."""

from pathlib import Path

from trainer import console
from trainer.errors import InputError
from trainer.report.files import REPORT, RUNNING, SUMMARY, Json, read_json, write_json, write_text
from trainer.report.page import run_page
from trainer.report.run import Run, read_run


def mark_ended(folder: Path, status: str, cause: str | None = None) -> Run:
    """Write the summary and the report. This needs no rank, so it also serves after a crash."""
    run = read_run(folder, status=status, cause=cause and console.safe(cause))
    write_json(folder / SUMMARY, run.summary)
    (folder / RUNNING).unlink(missing_ok=True)
    write_text(folder / REPORT, run_page(run))
    return run


def read_summary(folder: Path) -> Json | None:
    """None until the run has ended."""
    return read_json(folder / SUMMARY)


def has_completed(folder: Path) -> bool:
    try:
        return (read_summary(folder) or {}).get("status") == "completed"
    except InputError:  # a host's crash can empty the summary
        return False
