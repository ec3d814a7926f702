"""Arrays in files, which are read in place and must not change while a job runs."""

import os
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.errors import RunError

_Stamp = tuple[int, int, int]


class StoredArray:
    """An array that is read with pread. A mapped file that shrinks would raise SIGBUS."""

    def __init__(
        self,
        path: Path,
        dtype: np.dtype[Any],
        length: int,
        offset: int = 0,
        is_cached: bool = False,
    ) -> None:
        self.path = path
        self.dtype = dtype
        self.length = length
        self.offset = offset  # in bytes
        self._is_cached = is_cached
        self._stamp = _stamp(os.stat(path))
        if is_cached:  # an open file can still be read after the cache is deleted
            _opened(path, self._stamp)

    @property
    def end(self) -> int:
        """The offset of the first byte after it."""
        return self.offset + self.length * self.dtype.itemsize

    def __getitem__(self, index: int) -> int:
        """Return one value for a search. Only `read` checks that the file is unchanged."""
        return int(self._fetch(index, 1, False)[0])

    def read(self, first: int, end: int) -> NDArray[Any]:
        return self._fetch(first, max(0, min(end, self.length) - first), True)

    def _fetch(self, first: int, count: int, checked: bool) -> NDArray[Any]:
        size = self.dtype.itemsize
        try:
            file = _opened(self.path, self._stamp)
            data = os.pread(file.descriptor, count * size, self.offset + first * size)
            # Checked after reading, so that no change can slip in between.
            watched = file.descriptor if self._is_cached else self.path
            is_same = not checked or _stamp(os.stat(watched)) == self._stamp
        except OSError as error:
            raise self._lost(f"can no longer be read ({error.strerror})") from None
        if len(data) < count * size or not is_same:
            raise self._lost("was changed or cut short while the job was reading it")
        return np.frombuffer(data, self.dtype)

    def _lost(self, cause: str) -> RunError:
        if self._is_cached:
            return RunError(
                f"The prepared data {self.path} {cause}. Start the job again: it prepares the "
                "data anew, and resumes from its last checkpoint."
            )
        return RunError(
            f"The token file {self.path} {cause}. Restore it and start the job again, which "
            "resumes from its last checkpoint."
        )


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


# A corpus may have more files than a process may open.
@lru_cache(maxsize=256)
def _opened(path: Path, stamp: _Stamp) -> _OpenFile:
    return _OpenFile(path)


def _stamp(status: os.stat_result) -> _Stamp:
    """Leave out ctime, so that `chmod` or a new hard link does not end a run."""
    return status.st_ino, status.st_size, status.st_mtime_ns
