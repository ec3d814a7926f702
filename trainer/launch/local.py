"""The node below this process. It is kept between jobs, so torch is imported once for them all."""

import atexit
import contextlib
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from trainer.config.schema import Config
from trainer.launch import processes
from trainer.launch.supervisor import Peer, RankSlot
from trainer.planning.hardware import visible_gpus


class _Process:
    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.handle, self.channel = processes.spawn(
            "trainer.launch.node", stdout=subprocess.DEVNULL
        )
        atexit.register(self.end)

    def end(self) -> None:
        if self.handle.poll() is None:
            processes.kill_descendants(self.handle.pid)
            self.handle.kill()
            self.handle.wait()
        self.channel.close()
        atexit.unregister(self.end)
        _process.cache_clear()


@functools.cache
def _process() -> _Process:
    return _Process()


def warm_up(config: Config) -> None:
    """Have the node import for CPU ranks while this process checks the job and prepares data."""
    device = config.hardware.device or ("cuda" if visible_gpus() else "cpu")
    if config.launcher.kind == "local" and device == "cpu":
        _process().channel.send("preload")


@contextlib.contextmanager
def node(slots: list[RankSlot], address: str) -> Iterator[Peer]:
    """Its ranks get this process's folder, path and environment as they are now."""
    idle = _process()
    if idle.channel.receive() or idle.channel.closed:  # it was signalled or killed between jobs
        idle.end()
    process = _process()
    before = process.environment
    changes = {
        name: os.environ.get(name)
        for name in {*before, *os.environ}
        if before.get(name) != os.environ.get(name)
    }
    extras = {"environment": changes, "cwd": os.getcwd(), "path": sys.path}
    try:
        yield Peer(process.channel, socket.gethostname(), slots, address, extras)
    finally:
        if process.channel.closed:
            process.end()
