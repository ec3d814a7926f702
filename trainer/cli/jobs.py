"""What the commands that start ranks have in common."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer.config.schema import Config
from trainer.launch import place
from trainer.launch.cluster import hosts
from trainer.training.evaluation.result import takes_steps


def start(config: Config, task: str) -> int:
    """Run `task` on the ranks that a launcher has started, or else start them."""
    if place.detect():
        from trainer.launch import outside

        return outside.run(config, task)
    from trainer.launch import local

    local.warm_up(config)

    from trainer.training.preflight import launchable

    config = launchable(config, hosts.devices(config), trains=takes_steps(task))

    from trainer.launch.start import start as start_ranks

    return start_ranks(config, task)


def with_temporary_logs(config: Config, command: str, job: Callable[[Config], int]) -> int:
    """Run `job` in a temporary run folder, which stays only if it holds the logs of a failure."""
    folder = tempfile.mkdtemp(prefix=f"stagewise-{command}-")
    status = 0
    try:
        status = job(replace(config, run=replace(config.run, dir=folder)))
        return status
    finally:
        if status != 1 or not any(Path(folder).iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
