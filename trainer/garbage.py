"""Keeps Python's garbage collector from running when it would only cost time.

It would keep scanning the objects that imports and large schedules make. In training, each rank
would pause at another moment, and the whole job would wait for each.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FULL_EVERY = 100


@contextmanager
def collection_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def collection_skipped() -> Iterator[None]:
    """For a short command. What it has made then counts as old, and so is not scanned at once."""
    with collection_paused():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()


def collect_garbage(step: int) -> None:
    """A step's own garbage goes at once, since it may hold tensors and is quick to find."""
    gc.collect(0 if step % _FULL_EVERY else 2)
