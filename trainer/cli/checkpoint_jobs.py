"""Starts the jobs that run a checkpoint on any mesh, and change nothing in its run."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trainer import console
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.folder import offered
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.manifest import Checkpoint, open_checkpoint
from trainer.cli import jobs
from trainer.config.presets import Presets
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.launch import place
from trainer.launch.cluster import hosts, slurm
from trainer.runs.files import CONFIG, Json, read_json
from trainer.training.preflight import launchable, run_folder


class CheckpointJob(NamedTuple):
    # Takes the overrides, the presets, the run's config and the path that was given.
    compose: Callable[[Sequence[str], Presets, Config, Path], Config]
    task: str
    result_file: str  # which the ranks leave among their logs
    show: Callable[[Json, bool], None]  # that result, as JSON or not


def run(options: Namespace, job: CheckpointJob) -> int:
    with Holds() as holds:  # a live run must not delete it while the ranks start
        checkpoint, _ = offered(options.source, holds.before(open_checkpoint))
        return _start(options, job, checkpoint)


def _start(options: Namespace, job: CheckpointJob, checkpoint: Checkpoint) -> int:
    outside = place.detect()
    leads = not (outside and outside.rank)
    trained = stored_config(checkpoint.manifest.config)
    presets = Presets(options.config_dir)
    if checkpoint.manifest.version == "0.1.0":  # it stored a default, which nobody had given
        trained = replace(trained, train=replace(trained.train, eval_batches=None))
    # The ranks choose again, since only they compare the files with their checksums.
    source = options.source.expanduser().absolute()
    config = job.compose(options.overrides, presets, trained, source)
    command = options.command
    queued = config.launcher.kind == "slurm" and not outside
    if not (queued or config.run.dir or config.run.name):
        return jobs.with_temporary_logs(
            config, command, lambda placed: jobs.start(placed, job.task)
        )
    config = replace(config, run=replace(config.run, dir=run_folder(config.run)))
    if leads:
        _check_log_folder(command, Path(str(config.run.dir)), checkpoint.folder)
    return _through_slurm(config, job, options.json) if queued else jobs.start(config, job.task)


def _check_log_folder(command: str, folder: Path, checkpoint: Path) -> None:
    around = checkpoint.resolve().parents[:2]
    run = next((parent for parent in around if (parent / CONFIG).exists()), checkpoint.resolve())
    if folder.resolve().is_relative_to(run):
        raise InputError(
            f"run.dir={folder} would put the job's logs into {run}, which stagewise {command} "
            "does not change. Give a new folder outside it."
        )
    if os.path.isdir(folder) and os.listdir(folder):
        raise InputError(
            f"run.dir={folder} is not empty, and stagewise {command} would write its logs there. "
            "Give a new folder."
        )


def _through_slurm(config: Config, wanted: CheckpointJob, as_json: bool) -> int:
    """Wait for the job, and show the result that it leaves in its folder."""
    job = slurm.submit(launchable(config, hosts.devices(config), trains=False), wanted.task)
    if job is None:
        return 0
    console.tell(f"Waiting for its result. Ctrl-C leaves the job running; `scancel {job}` ends it.")
    slurm.wait([job])
    path = Path(str(config.run.dir), wanted.result_file)
    if (result := read_json(path)) is None:
        raise RunError(
            f"SLURM job {job} ended, and {path} does not exist. The job's output gives the cause. "
            "If it shows a result, choose a run.dir that this host shares with the nodes."
        )
    wanted.show(result, as_json)
    return 0
