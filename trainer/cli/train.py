"""`stagewise` without a command trains one job, or each job of a sweep."""

from argparse import Namespace

from trainer.cli import jobs
from trainer.config.request import Request


def execute(request: Request, options: Namespace) -> int:
    if request.is_sweep():
        from trainer.launch.sweeps.multirun import sweep

        return sweep(request)
    return jobs.start(request.compose(), "train")
