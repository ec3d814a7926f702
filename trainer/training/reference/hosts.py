"""Gives every rank the same segments, whether or not the hosts share their cache."""

import fcntl
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from trainer.checkpoint.collective_io import on_all, say_once
from trainer.data.documents import Counts
from trainer.data.store.cache import CacheEntry
from trainer.errors import InputError
from trainer.parallel.world import World
from trainer.training.reference.store import Index, Segment, Store, stored_bytes, whole_array
from trainer.training.reference.survey import Survey

_POLL_S = 0.5


def shared_index(world: World, store: Store, wanted: Survey, name: str) -> Index:
    """Copy what any host has of the wanted examples to the others, and index it.

    It is refused if a host has no room for all of them. `name` says whose results they are.
    """
    own: dict[str, CacheEntry] = {}

    def look() -> None:
        own.update(_useful(world, store, np.sort(wanted.keys)))
        lacking = wanted.select(~Index(list(own.values()), store.top).holds(wanted.keys))
        _require_room(world, store, lacking, name)

    def copy(segment_name: str, segment: Segment) -> None:
        if segment_name not in own:
            own[segment_name] = store.write(segment)

    on_all(world, look)
    held = world.all_gather(set(own))
    for segment_name in sorted(set.union(*held) - set.intersection(*held)):
        world.doing(f"copying the results of {name} between hosts")
        holder = next(rank for rank, names in enumerate(held) if segment_name in names)
        arrays = own[segment_name].arrays if world.rank == holder else {}
        segment = {array: whole_array(own[segment_name], array) for array in arrays}
        on_all(world, partial(copy, segment_name, world.broadcast(segment, holder)))
    return Index([own[segment_name] for segment_name in sorted(own)], store.top)


def _useful(world: World, store: Store, keys: Counts) -> Iterator[tuple[str, CacheEntry]]:
    """Yield the sound segments that hold any of the sorted keys."""
    names = store.names() if len(keys) else []
    # Checksums are remembered, so ranks that start at different segments share that work.
    first = len(names) * world.rank // world.size
    for name in names[first:] + names[:first]:
        world.doing(f"checking {store.folder / name}")
        if entry := store.open(name):
            held = whole_array(entry, "keys")
            if np.any(keys.take(keys.searchsorted(held), mode="clip") == held):
                yield name, entry


def _require_room(world: World, store: Store, lacking: Survey, name: str) -> None:
    size = stored_bytes(len(lacking.keys), lacking.rows.sum(), store.top)
    free = shutil.disk_usage(next(f for f in store.folder.absolute().parents if f.exists())).free
    if size > free:
        less = ", lower loss.top_k, or train on less data" if store.top else ""
        raise InputError(
            f"The results of {name} need {decimal(size)} in {store.folder}, and that disk has "
            f"{decimal(free)} free on {world.host}. Set STAGEWISE_CACHE to a folder with more "
            f"room{less}."
        )


@contextmanager
def taking_turns(world: World, lock: Path, name: str, poll: Callable[[], None]) -> Iterator[None]:
    """Wait until no other job holds the lock, and keep others waiting meanwhile."""
    with ExitStack() as stack:
        has_waited = False
        while not world.broadcast(world.rank == 0 and _try_lock(lock, stack)):
            if not has_waited:
                say_once(world, f"Another job is computing {name}. This one waits for the results.")
            has_waited = True
            world.doing(f"waiting for another job to compute {name}")
            poll()
            time.sleep(_POLL_S)
        yield


def _try_lock(lock: Path, stack: ExitStack) -> bool:
    """Where the file system has no locks, work is repeated and not harmed."""
    with suppress(OSError), ExitStack() as trial:
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = trial.enter_context(lock.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        stack.push(trial.pop_all())
    return True
