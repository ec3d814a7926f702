"""Starting our own modules in new processes, and leaving none behind."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

import trainer
from trainer.launch import signals
from trainer.launch.wire import Channel

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def python_command(module: str) -> list[str]:
    """Calls `main` in `module` of this very package, whatever else is called `trainer`."""
    root = str(Path(trainer.__file__).parent.parent)
    find_us = f"import sys; sys.path.insert(0, {root!r}); import trainer; del sys.path[0]"
    return [sys.executable, "-u", "-P", "-c", f"{find_us}; from {module} import main; main()"]


def spawn(module: str, **options: Any) -> tuple[subprocess.Popen[bytes], Channel]:
    """The new process finds the other end with `parent_channel`."""
    ours, theirs = socket.socketpair()
    with theirs, signals.deferred():
        command = [*python_command(module), str(os.getpid()), str(theirs.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], **options
        )
    return process, Channel(ours)


def parent_channel() -> Channel:
    connection = socket.socket(fileno=int(sys.argv.pop()))
    if os.getppid() != int(sys.argv.pop()):
        sys.exit(1)  # an order may be waiting, but the parent that gave it has died
    connection.set_inheritable(False)
    return Channel(connection)


def die_with_parent(enabled: bool = True) -> None:
    """Works also on a process that is stopped, or stuck in native code."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0)


def adopt_orphans() -> None:
    """Keep what a dead child started, such as W&B's service, among our descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int | None = None) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
