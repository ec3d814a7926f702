"""The thread that writes and deletes checkpoints while training goes on."""

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from trainer.parallel.world import World


@cache
def _writers(training: World) -> World:
    """The ranks' writers talk in a group of their own, so they never wait for a training step."""
    writers = World(torch.device("cpu"), dist.new_group(backend="gloo", timeout=timedelta(days=1)))
    writers.host = training.host
    return writers


class Background:
    """Does its work in the order in which it was given."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._writers: World | None = None
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._queued: list[futures.Future[None]] = []
        self._save: futures.Future[None] | None = None

    def start_save(self, save: Callable[[World], None]) -> None:
        """Every rank calls this. `save` is given the only world that it may use."""
        self._writers = _writers(self._world)
        self._save = self._thread.submit(save, self._writers)
        self._queued.append(self._save)

    def queue(self, work: Callable[[], None]) -> None:
        """Do some work of this rank alone after the save in flight, unless that save fails."""
        save = self._save

        def after_the_save() -> None:
            if not (save and save.exception()):
                work()

        self._queued.append(self._thread.submit(after_the_save))

    def poll(self) -> None:
        """Raise the failure of a save that has ended. Every rank calls this, and all raise it."""
        if self._save and not self._world.largest(int(not self._save.done())):
            ended = self._save
            self._save = None
            self._queued.remove(ended)
            ended.result()

    def wait(self) -> None:
        """Wait for all work, and raise its failure. A rank that has failed may call this alone."""
        queued = self._queued
        self._queued = []
        self._save = None
        while futures.wait(queued, timeout=0.1).not_done:
            # The watchdog is shown the writer's progress, so it ends the job only if that stops.
            if self._writers and self._writers.activity[0] > self._world.activity[0]:
                self._world.activity = self._writers.activity
        for work in queued:
            work.result()
