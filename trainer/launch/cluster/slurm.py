"""Submitting jobs to SLURM."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from trainer.config import stored
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import causes
from trainer.launch.cluster import hosts, sbatch
from trainer.runs import rundir

_POLL_S = 10.0


def submit(config: Config, task: str = "train") -> str | None:
    """Returns the job's id. Under `launcher.dry_run` it prints the script, without secrets."""
    if config.launcher.dry_run:
        print(sbatch.script(stored.loads(stored.dump(config)), task), end="")
        return None
    script = sbatch.script(config, task)
    if not shutil.which("sbatch"):
        raise InputError(
            "launcher=slurm needs sbatch, which is not on the PATH. "
            "Run this on the cluster's login node, or print the script with launcher.dry_run=true."
        )
    options = sbatch.options(config)
    if config.run.dir and "dependency" not in options:
        _refuse_second_job(Path(config.run.dir))
    environment = sbatch.environment(config, os.environ | hosts.deepspeed_env())
    reply = subprocess.run(
        ["sbatch", "--parsable"], input=script, env=environment, capture_output=True, text=True
    )
    job = re.search(r"^\d+", reply.stdout, re.MULTILINE)
    if reply.returncode or not job:
        raise InputError(
            f"SLURM refused the job:\n{reply.stderr.strip()}\n"
            "Check the launcher's keys; launcher.dry_run=true prints the script."
        )
    output = options.get("output", f"slurm-{job[0]}.out")
    causes.tell(f"Submitted SLURM job {job[0]}. Its output goes to {output}.")
    return job[0]


def wait(jobs: Sequence[str]) -> None:
    """Until all have left the queue. A requeued job keeps its id, so it is waited for."""
    while True:
        reply = _squeue(f"--jobs={','.join(jobs)}")
        forgotten = "Invalid job id" in reply.stderr  # other errors pass: controllers get busy
        if forgotten or (reply.returncode == 0 and not reply.stdout.strip()):
            return
        time.sleep(_POLL_S)


def queued_job(folder: Path) -> str | None:
    """The job of this run folder that is waiting or running."""
    lines = _squeue("--me").stdout.splitlines() if shutil.which("squeue") else []
    jobs = {comment: job for job, _, comment in (line.partition(" ") for line in lines)}
    return jobs.get(sbatch.folder_tag(str(folder)))


def _refuse_second_job(folder: Path) -> None:
    """Now, rather than after hours in the queue."""
    if job := queued_job(folder):
        raise InputError(
            f"run.dir={folder} belongs to SLURM job {job}, which is queued or running. "
            f"Cancel it with `scancel {job}`, or choose another run.dir."
        )
    if (folder / rundir.LOCK_FILE).exists():
        with rundir.locked(folder):
            pass


def _squeue(selection: str) -> subprocess.CompletedProcess[str]:
    command = ["squeue", "--noheader", "--format=%i %k", selection]
    return subprocess.run(command, capture_output=True, text=True)
