"""File work that succeeds or fails on all ranks alike."""

import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from trainer import console
from trainer.checkpoint.folder import clear_scratch, publish, scratch
from trainer.checkpoint.manifest import MANIFEST, Checkpoint, open_checkpoint, verify_files
from trainer.errors import InputError, StagewiseError
from trainer.parallel.world import World

T = TypeVar("T")

# How long a network file system may take to show a new folder on another host.
PATIENCE_S = 5.0


def _attempt(world: World, work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except StagewiseError as error:
        return None, error
    except OSError as error:
        return None, OSError(error.errno, f"{error.strerror or error} (host {world.host})")


def on_all(world: World, work: Callable[[], T]) -> list[T]:
    """Every rank's result, on rank 0. If any rank fails, all raise the first failure."""
    result, error = _attempt(world, work)
    for failure in world.all_gather(error):
        if failure:
            raise failure
    return world.gather(cast(T, result))


def on_first(world: World, work: Callable[[], T]) -> T:
    """Rank 0 does the work, and all ranks get its result or its failure."""
    result, failure = world.broadcast(_attempt(world, work) if world.rank == 0 else (None, None))
    if failure:
        raise failure
    return cast(T, result)


def say_once(world: World, message: str) -> None:
    if world.rank == 0:
        console.say(message)


def appears(path: Path) -> bool:
    """Wait briefly for a path that another host has made, and return whether it is there."""
    deadline = time.monotonic() + PATIENCE_S
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        # Listing a folder makes NFS drop what it has cached about it.
        list(next(parent for parent in path.parents if parent.exists()).iterdir())
        time.sleep(0.1)
    return True


def _hosts_without(world: World, path: Path) -> str:
    """The hosts that do not see a path that rank 0 sees."""
    hosts = world.all_gather(None if appears(path) else world.host)
    return ", ".join(dict.fromkeys(filter(None, hosts)))


def check_shared(world: World, root: Path) -> None:
    """Every rank must see the checkpoints folder, and it must allow all that a save does."""

    def make_probe() -> Path:
        clear_scratch(root)
        probe = scratch(root, uuid.uuid4().hex)
        probe.mkdir(parents=True)
        return probe

    way_out = "Put run.dir on a file system that all nodes share, or set checkpoint.enabled=false."
    try:
        probe = on_first(world, make_probe)
        if hosts := _hosts_without(world, probe):
            raise InputError(f"{root} is not shared with {hosts}. {way_out}")
        on_all(world, (probe / str(world.rank)).touch)
        on_first(world, partial(publish, probe, scratch(root, "renamed")))
    except OSError as error:
        raise InputError(f"{root} cannot be written: {error.strerror}. {way_out}") from None
    finally:
        if world.rank == 0:
            clear_scratch(root)


def open_verified(world: World, folder: Path) -> Checkpoint:
    """A checkpoint whose checksums hold. Each file is read by one rank."""
    stored = on_first(world, partial(open_checkpoint, folder))
    if hosts := _hosts_without(world, folder / MANIFEST):
        raise InputError(
            f"The checkpoint {folder} cannot be seen from {hosts}. "
            "Put it on a file system that all nodes share."
        )
    progress = partial(world.doing, f"checking {folder}")
    on_all(world, partial(verify_files, stored, world.rank, world.size, progress))
    return stored
