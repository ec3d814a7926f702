"""Refuses a `run.dir` that the hosts do not share, where that would lose the run's checkpoints."""

from contextlib import suppress
from pathlib import Path

from trainer.checkpoint import folder
from trainer.checkpoint.collective_io import say_once
from trainer.console.wording import abridged
from trainer.errors import InputError
from trainer.parallel.world import World
from trainer.runs import allocation


def accept_private_folders(world: World, root: Path, remote: list[int]) -> None:
    """Say where the checkpoints go, or raise the same error on all ranks."""
    views = world.all_gather((world.host, _last_step(root)))
    first, first_step = views[0]
    others = abridged([*dict.fromkeys(views[rank][0] for rank in remote)])
    unshared = f"run.dir={root.parent} is not shared with {others}"
    if world.broadcast(bool(allocation.job_name())):
        raise InputError(
            f"{unshared}, and SLURM may wipe a node's disk or requeue the job on other nodes. Put "
            "run.dir on a file system that all nodes share, or set checkpoint.enabled=false."
        )
    host, step = max((views[rank] for rank in remote), key=lambda view: view[1])
    if step > first_step:
        raise InputError(
            f"{unshared}, and {host} has checkpoints there up to step-{step}, which the first "
            f"host, {first}, lacks. To resume them, make {host} the first host, or copy the "
            f"folder to {first}. To start anew, use another run.dir."
        )
    say_once(world, f"{unshared}, so checkpoints travel to {first}.")


def _last_step(root: Path) -> int:
    with suppress(InputError):  # nothing on this host needs to read the folder
        return max(map(folder.step_of, folder.steps(root)), default=0)
    return 0
