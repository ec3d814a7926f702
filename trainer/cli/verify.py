"""`stagewise verify` compares the mesh with one plain process."""

from argparse import Namespace

from trainer.cli import jobs
from trainer.config.request import Request
from trainer.errors import InputError
from trainer.launch import place


def execute(request: Request, options: Namespace) -> int:
    config = request.compose()
    task = "verify-json" if options.json else "verify"
    if config.launcher.kind == "slurm":
        raise InputError(
            "launcher=slurm returns once a job is queued, so it cannot give verify's verdict. "
            "Drop the launcher's keys, and use `srun stagewise verify ...`."
        )
    if config.run.dir or config.launcher.kind != "local" or place.detect():
        return jobs.start(config, task)
    return jobs.with_temporary_logs(config, "verify", lambda placed: jobs.start(placed, task))
