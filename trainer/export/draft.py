"""The hidden folder in which an export is written before it gets its name."""

import fcntl
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.checkpoint import folder

_LOCK = "stagewise-export.lock"


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block succeeds and is deleted if not."""
    _clear_abandoned(out.parent)
    scratch = folder.scratch(out.parent, uuid.uuid4().hex)
    draft = scratch / "export"
    try:
        draft.mkdir(parents=True)
        with _unwinding_on_signals(), open(scratch / "new.lock", "w") as lock:
            with suppress(OSError):  # without locks, no other export ever clears this one
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (scratch / "new.lock").rename(scratch / _LOCK)
            yield draft
            for path in draft.rglob("*"):
                folder.sync(path)
            folder.publish(draft, out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turn the signals that would end the process at once into an exit that cleans up."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _clear_abandoned(parent: Path) -> None:
    """Delete the drafts of killed exports. One that is still being written holds its lock."""
    for path in parent.glob(f"{folder.scratch(parent, '*').name}/{_LOCK}"):
        with suppress(OSError), open(path, "r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent)
