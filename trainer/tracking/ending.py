"""Ends a run by writing its summary and report from the records on disk."""

from pathlib import Path

from trainer import console
from trainer.report.page import run_page
from trainer.runs.files import REPORT, RUNNING, SUMMARY, write_json, write_text
from trainer.runs.run import Run, read_run


def mark_ended(folder: Path, status: str, cause: str | None = None) -> Run:
    """Write the summary and the report. This needs no rank, so it also serves after a crash."""
    run = read_run(folder, status=status, cause=cause and console.safe(cause))
    write_json(folder / SUMMARY, run.summary)
    (folder / RUNNING).unlink(missing_ok=True)
    write_text(folder / REPORT, run_page(run))
    return run
