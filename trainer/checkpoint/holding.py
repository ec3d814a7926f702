"""Keeps a live run from deleting a checkpoint that another process reads.

Readers share a lock on the manifest. That writes nothing into the run, and ends with the process.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, Checkpoint


class Holds(ExitStack):
    """The checkpoints that a reader holds, until this is closed."""

    def hold(self, folder: Path) -> None:
        # The reader reports a missing manifest, and some file systems have no locks.
        with suppress(OSError):
            fcntl.flock(self.enter_context((folder / MANIFEST).open("rb")), fcntl.LOCK_SH)

    def before(self, read: Callable[[Path], Checkpoint]) -> Callable[[Path], Checkpoint]:
        """Return a `read` that first holds its checkpoint."""

        def hold_and_read(folder: Path) -> Checkpoint:
            self.hold(folder)
            return read(folder)

        return hold_and_read


@contextmanager
def excluding_readers(folder: Path) -> Iterator[None]:
    """Raise BlockingIOError if the checkpoint is held."""
    with ExitStack() as stack:
        try:
            # NFS gives an exclusive lock only on a file that is open for writing.
            manifest = stack.enter_context((folder / MANIFEST).open("r+b"))
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # the file system has no locks
            pass
        yield
