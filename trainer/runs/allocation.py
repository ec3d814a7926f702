"""The folders of unnamed runs in a SLURM job: `slurm-JOBID`, then `slurm-JOBID-2` and so on.

Each folder records the config that it is for, so that a requeued job finds it again.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer.config.keys import flatten
from trainer.config.schema import Config
from trainer.config.stored import to_dict
from trainer.errors import InputError
from trainer.runs.files import CONFIG
from trainer.runs.run import has_completed

_CLAIM = ".job"  # the config's digest, and how often the job had been requeued at its last start
_NOT_OF_THE_RUN = ("launcher.", "wandb.", "checkpoint.resume", "train.hang_timeout_s")


def job_name() -> str | None:
    """Return the name of this SLURM job's first folder, or None outside a job."""
    job = os.environ.get("SLURM_JOB_ID")
    if job and "WANDB_SWEEP_ID" in os.environ:  # an agent runs many trials in one job
        job += f"-{os.environ.get('WANDB_RUN_ID')}"
    return f"slurm-{job}" if job else None


def free_folder(parent: Path) -> Path:
    """The first of this job's folders that holds no single run."""
    return next(
        folder
        for folder in _folders(parent)
        if not any(os.path.exists(folder / name) for name in (_CLAIM, CONFIG))
    )


def claim_folder(parent: Path, config: Config) -> Path:
    """The folder that an earlier start of this run used, or else a new one."""
    values = flatten(to_dict(config))
    own = [item for item in values.items() if not item[0].startswith(_NOT_OF_THE_RUN)]
    digest = hashlib.sha256(repr(own).encode()).hexdigest()
    requeues = os.environ.get("SLURM_RESTART_COUNT", "0")
    try:
        folder = next(f for f in _folders(parent) if _is_new(f) or _was_ours(f, digest, requeues))
        (folder / _CLAIM).write_text(f"{digest} {requeues}")
    except OSError as error:
        raise InputError(
            f"{parent.absolute()} cannot be written: {error.strerror}. Choose a run.dir."
        ) from None
    return folder


def _folders(parent: Path) -> Iterator[Path]:
    yield parent / f"{job_name()}"
    yield from (parent / f"{job_name()}-{n}" for n in itertools.count(2))


def _is_new(folder: Path) -> bool:
    """Make the folder. Of several runs that start at once, only one succeeds."""
    folder.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _was_ours(folder: Path, digest: str, requeues: str) -> bool:
    if not (folder / _CLAIM).exists():  # the job may have begun under an older Stagewise
        return requeues != "0" and (folder / CONFIG).exists()
    claimed, _, then = (folder / _CLAIM).read_text(errors="replace").partition(" ")
    # The same command after one that completed is a second run, unless the job was requeued.
    return claimed == digest and (then != requeues or not has_completed(folder))
