"""The run folder: where it is, its logs, and the lock that keeps a second job out."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from trainer import console
from trainer.errors import InputError

LOCK_FILE = ".lock"
RENEW_S = 2.0
EXPIRE_S = 30.0
_CLOCK_SKEW_S = 600.0
_CLEAN_UP_S = 10.0


class Anchor:
    """Holds on to a folder, so that it is found again after it was renamed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def path(self) -> Path:
        """Where the folder is now, or where it last was if it is lost."""
        self._find()
        return self._path

    @property
    def lost(self) -> bool:
        """Whether the folder was deleted, which a move to another file system also does."""
        return not self._find()

    def _find(self) -> bool:
        if self._is_at(self._path):
            return True
        present = Path(os.path.realpath(f"/proc/self/fd/{self._descriptor}"))
        if found := self._is_at(present):
            self._path = present
        return found

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError as error:  # a file server that stalls has not lost the folder
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def log_path(folder: Path, rank: int) -> Path:
    return folder / "logs" / f"rank-{rank}.log"


def redirect_output(log: Path) -> None:
    """Append all that this process prints, native libraries included, to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Hold the folder. If this process dies, the ranks that share the descriptor keep it.

    `flock` frees a dead job's folder at once, but many cluster file systems keep it to one host.
    So the owner also rewrites the file every few seconds, and other hosts watch for that.
    """
    path = folder / LOCK_FILE
    owner = _owner(folder)
    if owner and owner.get("host") != socket.gethostname():
        _await_expiry(folder, owner)
        path.unlink(missing_ok=True)  # an NFS server keeps a crashed host's flock on the old file
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(
            f"run.dir={folder} cannot be written: {error.strerror}. Choose another run.dir."
        ) from None
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if _take_flock(folder, descriptor):
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        elif (owner := _owner(folder)) and not _died_here(owner):
            _await_expiry(folder, owner)
        stack.enter_context(_renewing(folder, descriptor))
        yield descriptor


def _take_flock(folder: Path, descriptor: int) -> bool:
    """Take the lock, or return False if the file system has no locks."""
    deadline = time.monotonic() + _CLEAN_UP_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # The ranks of a launcher that has just been killed need a moment to go.
            owner = _owner(folder)
            if not _died_here(owner) or time.monotonic() > deadline:
                raise _in_use(folder, owner) from None
            time.sleep(0.05)
        except OSError:
            return False
        else:
            return True


def _died_here(owner: dict[str, Any]) -> bool:
    if owner.get("host") != socket.gethostname():
        return False
    try:
        return psutil.Process(owner.get("pid")).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _await_expiry(folder: Path, owner: dict[str, Any]) -> None:
    if time.time() - (folder / LOCK_FILE).stat().st_mtime > _CLOCK_SKEW_S:
        return
    console.tell(
        f"{folder} was last used on {owner.get('host')}. "
        f"Waiting up to {EXPIRE_S:.0f} s to see whether that job is alive."
    )
    deadline = time.monotonic() + EXPIRE_S
    while time.monotonic() < deadline and (current := _owner(folder)):
        if current != owner:
            raise _in_use(folder, current)
        time.sleep(RENEW_S / 4)


@contextlib.contextmanager
def _renewing(folder: Path, descriptor: int) -> Iterator[None]:
    released = threading.Event()
    me = {"host": socket.gethostname(), "pid": os.getpid()}
    anchor = Anchor(folder)

    def sign() -> None:
        owner = {**me, "time": time.time()}
        with contextlib.suppress(OSError):  # a full disk is reported by what needs the space
            os.pwrite(descriptor, json.dumps(owner).ljust(512).encode(), 0)
            os.fsync(descriptor)

    def renew() -> None:
        while not released.wait(RENEW_S):
            # A job that was suspended for long enough has been taken for dead.
            if (owner := _owner(anchor.path)) and not me.items() <= owner.items():
                console.tell(f"{_in_use(folder, owner)} This job has lost it, and ends.")
                os._exit(1)
            sign()

    sign()
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        os.ftruncate(descriptor, 0)


def _owner(folder: Path) -> dict[str, Any]:
    """Opens the file anew each time, which is what makes NFS look at the server."""
    try:
        return dict(json.loads((folder / LOCK_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _in_use(folder: Path, owner: dict[str, Any]) -> InputError:
    who = f" (process {owner.get('pid')} on {owner.get('host')})" if owner else ""
    return InputError(
        f"run.dir={folder} is in use by a live job{who}. Stop that job, or choose another run.dir."
    )
