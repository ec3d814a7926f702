"""Writes metrics.jsonl so that it holds each step once, wherever the last start was killed."""

import json
import mmap
import os
import shutil
from pathlib import Path

from trainer.runs.history import METRICS, Row, parse_row


class Journal:
    """A row that still awaits its evaluation is open: it is on disk, but without its line end.

    What a full disk refuses waits in memory, and is written with the next row.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._file = (folder / METRICS).open("a+b", buffering=0)
        self.last_row: Row = {}
        self._last_start = 0
        self._open = False
        self._written = self._size_before(first_step)
        self._waiting = bytearray()
        self._file.truncate(self._written)

    @property
    def waiting_rows(self) -> int:
        return self._waiting.count(b"\n")

    def append(self, row: Row, leave_open: bool = False) -> None:
        self._end_line()
        self.last_row = row
        self._last_start = self._written + len(self._waiting)
        self._open = leave_open
        self._waiting += json.dumps(row, allow_nan=False).encode() + b"\n" * (not leave_open)
        self._flush()
        if "train/checkpoint_s" in row:  # a resume will count on every row up to this one
            os.fsync(self._file.fileno())

    def amend(self, metrics: Row) -> None:
        """Add to the last row and end it. The stages stay last, where readers expect them."""
        row = {**self.last_row, **metrics}
        if self._last_start < self._written:
            self._written = self._file.truncate(self._last_start)
        del self._waiting[self._last_start - self._written :]
        self._open = False
        self.append(dict(sorted(row.items(), key=lambda item: item[0].startswith("stage/"))))

    def copy_to(self, folder: Path) -> None:
        """Go on in a new file with all the rows so far, after the old one was deleted."""
        with (folder / METRICS).open("ab") as new:
            self._file.seek(0)
            shutil.copyfileobj(self._file, new)
        self._file.close()
        self._file = (folder / METRICS).open("a+b", buffering=0)

    def close(self) -> None:
        with self._file:
            self._end_line()
            self._flush()

    def _end_line(self) -> None:
        if self._open:
            self._waiting += b"\n"
            self._open = False

    def _flush(self) -> None:
        while self._waiting:
            count = self._file.write(self._waiting)
            self._written += count
            del self._waiting[:count]

    def _size_before(self, step: int) -> int:
        """Return the file's size up to the end of the last whole row before `step`."""
        if step == 1 or not os.fstat(self._file.fileno()).st_size:
            return 0
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = len(text)
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if (row := parse_row(text[start:end])) and row["step"] < step:
                    self.last_row = row
                    self._last_start = start
                    self._open = text[end - 1 : end] != b"\n"
                    break
                end = start
        return end
