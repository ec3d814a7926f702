"""Tells Stagewise's records from users' files of the same name, which are never replaced."""

import itertools
import os
import re
from pathlib import Path

from trainer import console
from trainer.errors import InputError
from trainer.runs.files import CONFIG, PLAN, RECUTS, REPORT, RUNNING, SUMMARY, SWEEP, TRACE
from trainer.runs.history import METRICS
from trainer.runs.rundir import LOCK_FILE

_HEAD_BYTES = 1 << 20
_PAGE = (rb"Stagewise</title>",)
_STATE = (rb'"format": ?\d', rb'"emulated"')
# What every version has written near the start of each file.
_SIGNATURES = {
    CONFIG: (rb"format: \d", rb"\npartition:"),
    PLAN: (rb'"format": ?\d', rb'"microbatches"'),
    METRICS: (rb'"train/predicted_step_s"',),
    SUMMARY: _STATE,
    RUNNING: _STATE,
    TRACE: _STATE,
    RECUTS: (rb'"format": ?\d', rb'"promised_gain"'),
    REPORT: _PAGE,
    LOCK_FILE: (rb'^\{"host": ',),
    SWEEP: (rb'"format": ?\d', rb'"cells"'),
    "sweep.csv": (rb"rank,job,status,",),
    "comparison.html": _PAGE,
}
_RUN_FILES = (CONFIG, PLAN, METRICS, SUMMARY, RUNNING, TRACE, RECUTS, REPORT, LOCK_FILE)
_SWEEP_FILES = (SWEEP, "sweep.csv", REPORT)


def is_foreign(path: Path) -> bool:
    """Whether something that Stagewise did not write has the name of one of its records."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return os.path.lexists(path)
    blank = not head.strip(b"\0 \r\n")  # as a crash leaves a file
    return not blank and not all(re.search(mark, head) for mark in _SIGNATURES[path.name])


def protect_users_files(folder: Path, sweep: bool = True) -> None:
    """Refuse a folder in which a run or a sweep would replace a user's files.

    A run that has checkpoints must be able to resume, so there such a file is renamed instead.
    """
    names = _SWEEP_FILES if sweep else _RUN_FILES
    foreign = [folder / name for name in names if is_foreign(folder / name)]
    if not foreign:
        return
    refusal = InputError(
        f"run.dir={folder} holds {', '.join(path.name for path in foreign)}, which Stagewise did "
        "not write and would replace. Move that away, or use a folder of its own, such as "
        f"run.dir={folder / 'run'}."
    )
    if not any(folder.glob("checkpoints/step-*/manifest.json")):
        raise refusal
    for path in foreign:
        places = (folder / f"{path.name}.kept-{n}" for n in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        try:
            path.rename(kept)
        except OSError:
            raise refusal from None
        console.tell(f"{path} is not as Stagewise writes it, so it is kept as {kept.name}.")
