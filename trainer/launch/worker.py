"""What `launcher=hostfile` and `launcher=slurm` start for each rank."""

import os
import signal
import sys
from dataclasses import replace

from trainer import console
from trainer.config.elastic import with_open_layout
from trainer.errors import StagewiseError
from trainer.launch import causes, handover, outside
from trainer.launch.cluster import hosts
from trainer.launch.job import resuming
from trainer.launch.place import detect


def main() -> None:
    console.guard_streams()
    try:
        sys.exit(_serve(sys.argv[1]))
    except StagewiseError as error:
        causes.tell(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _serve(task: str) -> int:
    config, token = handover.take()
    place = detect(lone_task=True)
    assert place, "only srun and DeepSpeed's node launcher start this module"
    launcher = config.launcher
    hardware = config.hardware
    if launcher.kind == "slurm" and launcher.gpus_per_node != 0 and not hardware.device:
        # GPUs are being paid for: if none shows, that is an error, not a run on CPUs.
        config = replace(config, hardware=replace(hardware, device="cuda"))
    if launcher.kind == "slurm" and launcher.min_nodes and place.size != hosts.devices(config):
        config = with_open_layout(config)
    if os.environ.get("SLURM_RESTART_COUNT"):
        config = resuming(config)
    # Over ssh the launching process restarts the job, and can do so after a lost host too.
    restarts = config.launcher.max_restarts if place.launcher == "srun" else 0
    ending = outside.serve(config, task, replace(place, token=token), restarts)
    if place.launcher == "srun" and ending.status == 128 + signal.SIGUSR1 and ending.cause:
        return 1  # out of time before the first step: a requeued job would get no further
    return ending.status
