"""Starts a job's ranks in the way that `launcher` says."""

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.launch.cluster import slurm, ssh
from trainer.launch.job import run_job
from trainer.launch.supervisor import RankSlot


def start(config: Config, task: str = "train") -> int:
    """Returns the exit status, having shown the cause of a failure. Needs the main thread.

    A local job's config has been through preflight. On a cluster rank 0 does that, as only it
    sees the devices.
    """
    if config.launcher.kind == "slurm":
        slurm.submit(config, task)
        return 0
    if config.launcher.kind == "hostfile":
        return ssh.run(config, task)
    size = Mesh.of(config.mesh).size
    slots = [RankSlot(rank, rank, size) for rank in range(size)]
    return run_job(config, task, slots, config.launcher.max_restarts).status
