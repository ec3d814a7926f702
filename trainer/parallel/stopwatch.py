"""Where a rank's time goes, measured without holding up the device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from trainer.schedule.actions import Action

Use = Literal[
    "forward",
    "backward",
    "recompute",
    "experts",
    "tp",
    "cp",
    "ep",
    "wait",
    "data",
    "reduce",
    "optimizer",
    "other",
]
COLLECTIVES = ("tp", "cp", "ep")
_EVENTS_AT_ONCE = 256


class Lap(NamedTuple):
    use: Use
    action: Action | None
    start_s: float
    end_s: float


class Stopwatch:
    """Every moment has one use. On CUDA the marks are events, and only reading laps waits."""

    def __init__(
        self, device: torch.device, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._clock = clock
        self._cuda = device.type == "cuda"
        self._marks: list[tuple[Use, Action | None, Any]] = []
        self._times: list[float] = []  # of the events that have been read

    def switch(self, use: Use, action: Action | None = None) -> int:
        """Start a lap, and return its index among those that `laps` gives next."""
        if self._cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((use, action, event))
            if len(self._marks) % _EVENTS_AT_ONCE == 0:
                self._read_passed()
        else:
            self._marks.append((use, action, self._clock()))
        return len(self._marks) - 1

    def _read_passed(self) -> None:
        """A step may have 50,000 events. After it, the device would idle while they are read."""
        for end in range(len(self._times) + _EVENTS_AT_ONCE, len(self._marks), _EVENTS_AT_ONCE):
            if not self._marks[end][2].query():
                break
            self._read(end)

    def _read(self, end: int) -> None:
        first = self._marks[0][2]
        unread = self._marks[len(self._times) : end]
        self._times += [first.elapsed_time(event) / 1e3 for _, _, event in unread]

    @contextmanager
    def aside(self, use: Use) -> Iterator[None]:
        """Count a part of the running action under another use."""
        before, action = self._marks[-1][:2] if self._marks else ("other", None)
        self.switch(use, action)
        yield
        self.switch(before, action)

    def laps(self) -> list[Lap]:
        """All laps since the last call, in seconds from the first. A new one starts at once."""
        laps = self.laps_so_far()
        self._marks = self._marks[-1:]
        self._times = []
        return laps

    def laps_so_far(self) -> list[Lap]:
        """The same, but `laps` will give them again."""
        self.switch("other")
        marks = self._marks
        if self._cuda:
            marks[-1][2].synchronize()
            self._read(len(marks))
            times = self._times
        else:
            times = [mark[2] - marks[0][2] for mark in marks]
        return [Lap(*marks[n][:2], times[n], times[n + 1]) for n in range(len(marks) - 1)]
