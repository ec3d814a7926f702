"""`stagewise doctor` starts its ranks under the launcher that training would use."""

import socket
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.cli import jobs
from trainer.config.request import Request
from trainer.config.schema import Config, DataConfig
from trainer.doctor import preset
from trainer.doctor.display import show
from trainer.doctor.readings import blank_report
from trainer.doctor.task import DEFAULT_TIMEOUT_S, REPORT_FILE, DoctorTask
from trainer.errors import InputError, RunError
from trainer.launch import outside, place
from trainer.launch.cluster import hosts, slurm
from trainer.launch.start import start
from trainer.planning.hardware import require_present
from trainer.runs.files import read_json
from trainer.training.preflight import check_host, launchable, locate, preflight


def execute(request: Request, options: Namespace) -> int:
    # A preset's timeout is meant for training steps. Only the command line changes the doctor's.
    timeout = f"train.hang_timeout_s={DEFAULT_TIMEOUT_S}"
    config = replace(request, overrides=(timeout, *request.overrides)).compose()
    started_outside = place.detect()
    if options.save and not (started_outside and started_outside.rank):
        preset.check_target(options.save)
    task = DoctorTask(options.json, str(options.save or ""))
    if started_outside:
        return outside.run(_for_doctor(config), str(task))
    if config.launcher.kind == "local" and config.run.dir:
        return _start_here(config, task)
    if config.launcher.kind == "local":
        return jobs.with_temporary_logs(config, "doctor", lambda placed: _start_here(placed, task))
    config = launchable(_for_doctor(config), hosts.devices(config))
    if config.launcher.kind == "slurm":
        return _through_slurm(config, task)
    return start(config, str(task))


def _for_doctor(config: Config) -> Config:
    """The same job without its data and checkpoints, in a folder where it disturbs no run."""
    config = locate(config)
    return replace(
        config,
        run=replace(config.run, dir=str(Path(str(config.run.dir), "doctor"))),
        data=DataConfig(seq_len=config.data.seq_len, document_mask=config.data.document_mask),
        checkpoint=replace(config.checkpoint, resume="never", init_from=None),
        launcher=replace(config.launcher, max_restarts=0),
    )


def _start_here(config: Config, task: DoctorTask) -> int:
    config = preflight(_for_doctor(config))[0]
    try:
        require_present(config, on_this_host=True)
    except InputError as lack:
        report = blank_report(config, [socket.gethostname()])
        report.error("no_device", [0], str(lack), "Check that `nvidia-smi` lists the GPUs.")
        show(report.to_json(), task.as_json)
        return 1
    check_host(config)
    return start(config, str(task))


def _through_slurm(config: Config, task: DoctorTask) -> int:
    """Wait for the job, because the verdict is the exit status."""
    path = Path(str(config.run.dir), REPORT_FILE)
    if not config.launcher.dry_run:
        path.unlink(missing_ok=True)
    job = slurm.submit(config, str(task))
    if job is None:
        return 0
    console.tell(f"Waiting for its report. Ctrl-C leaves the job running; `scancel {job}` ends it.")
    slurm.wait([job])
    report = read_json(path)
    if report is None:
        raise RunError(
            f"SLURM job {job} ended, and {path} does not exist. The job's output gives the cause. "
            "If it shows a report, choose a run.dir that this host shares with the nodes."
        )
    del report["format"]
    show(report, task.as_json)
    return 0 if report["ok"] and (report["saved"] or not task.save) else 1
