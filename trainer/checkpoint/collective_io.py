"""File work that succeeds or fails on all ranks alike."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from trainer import console
from trainer.checkpoint.folder import clear_scratch, publish, scratch
from trainer.checkpoint.manifest import MANIFEST, Checkpoint, open_checkpoint, verify_files
from trainer.checkpoint.remote.serving import served
from trainer.errors import InputError, StagewiseError
from trainer.parallel.world import World
from trainer.runs import allocation

T = TypeVar("T")

# How long a network file system may take to show a new folder on another host.
PATIENCE_S = 5.0
# Where a host that sees nothing in time is served by the first, and loses only speed.
_GLANCE_S = 1.0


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


def appears(path: Path, patience_s: float | None = None) -> bool:
    """Wait briefly for a path that another host has made, and return whether it is there."""
    deadline = time.monotonic() + (patience_s or PATIENCE_S)
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        # Listing a folder makes NFS drop what it has cached about it.
        list(next(parent for parent in path.parents if parent.exists()).iterdir())
        time.sleep(0.1)
    return True


def sharing_ranks(world: World, sees: bool) -> list[int]:
    """Return the ranks among which work on some files is divided, given whether this one sees them.

    Unless all do, another host may have only a copy, so the work stays on the first host.
    """
    views = world.all_gather((world.host, sees))
    if all(seen for _, seen in views):
        return list(range(world.size))
    return [rank for rank, view in enumerate(views) if view == views[0]]


def remote_ranks(world: World, root: Path) -> list[int]:
    """Return the ranks that do not see the checkpoints folder. The others must be able to save."""

    def make_probe() -> Path:
        clear_scratch(root)
        probe = scratch(root, uuid.uuid4().hex)
        probe.mkdir(parents=True)
        return probe

    try:
        probe = on_first(world, make_probe)
        # Under SLURM, a folder that is not seen in time is refused.
        sees = appears(probe, PATIENCE_S if allocation.job_name() else _GLANCE_S)
        on_all(world, lambda: (probe / str(world.rank)).touch() if sees else None)
        on_first(world, partial(publish, probe, scratch(root, "renamed")))
    except OSError as error:
        raise InputError(
            f"{root} cannot be written: {error.strerror}. Choose another run.dir, or set "
            "checkpoint.enabled=false."
        ) from None
    finally:
        if world.rank == 0:
            clear_scratch(root)
    return [rank for rank, seen in enumerate(world.all_gather(sees)) if not seen]


def open_verified(world: World, folder: Path) -> Checkpoint:
    """A checkpoint whose checksums hold. Each file is read by one rank."""
    stored = on_first(world, partial(open_checkpoint, folder))
    readers = sharing_ranks(world, world.rank == 0 or _is_here(stored))

    def verify() -> None:
        if world.rank in readers:
            progress = partial(world.doing, f"checking {folder}")
            verify_files(stored, readers.index(world.rank), len(readers), progress)

    on_all(world, verify)
    return stored if len(readers) == world.size else served(world, stored, world.rank in readers)


def _is_here(stored: Checkpoint) -> bool:
    """A host that was once the first may hold another run's checkpoint at the same path."""
    with suppress(OSError, StagewiseError):
        if appears(stored.folder / MANIFEST, _GLANCE_S):
            return open_checkpoint(stored.folder).manifest == stored.manifest
    return False
