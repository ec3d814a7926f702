"""What `launcher=hostfile` and `launcher=slurm` start for each rank."""

import os
import signal
import sys
from dataclasses import replace

from trainer import console
from trainer.config import stored
from trainer.errors import StagewiseError
from trainer.launch import causes, outside, processes
from trainer.launch.job import resuming
from trainer.launch.place import detect


def main() -> None:
    console.guard_streams()
    config = stored.loads(os.environ.pop(processes.CONFIG_VARIABLE))
    place = detect(lone_task=True)
    assert place, "only srun and DeepSpeed's node launcher start this module"
    launcher, hardware = config.launcher, config.hardware
    if launcher.kind == "slurm" and launcher.gpus_per_node != 0 and not hardware.device:
        # GPUs are being paid for: if none shows, that is an error, not a run on CPUs.
        config = replace(config, hardware=replace(hardware, device="cuda"))
    if os.environ.get("SLURM_RESTART_COUNT"):
        config = resuming(config)
    # Over ssh the launching process restarts the job, and can do so after a lost host too.
    restarts = config.launcher.max_restarts if place.launcher == "srun" else 0
    try:
        ending = outside.serve(config, sys.argv[1], place, restarts)
    except StagewiseError as error:
        causes.tell(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if place.launcher == "srun" and ending.status == 128 + signal.SIGUSR1 and ending.cause:
        sys.exit(1)  # out of time before the first step: a requeued job would get no further
    sys.exit(ending.status)
