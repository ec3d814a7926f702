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


class Lap(NamedTuple):
    use: Use
    action: Action | None
    start_s: float
    end_s: float


class Stopwatch:
    """Every moment has one use. On CUDA the marks are events, which are read after the step."""

    def __init__(
        self, device: torch.device, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._clock = clock
        self._cuda = device.type == "cuda"
        self._marks: list[tuple[Use, Action | None, Any]] = []

    def switch(self, use: Use, action: Action | None = None) -> int:
        """Start a lap, and return its index among those that `laps` gives next."""
        if self._cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((use, action, event))
        else:
            self._marks.append((use, action, self._clock()))
        return len(self._marks) - 1

    @contextmanager
    def aside(self, use: Use) -> Iterator[None]:
        """Count a part of the running action under another use."""
        before, action = self._marks[-1][:2] if self._marks else ("other", None)
        self.switch(use, action)
        yield
        self.switch(before, action)

    def laps(self) -> list[Lap]:
        """All laps since the last call, in seconds from the first. A new one starts at once."""
        self.switch("other")
        marks = self._marks
        self._marks = self._marks[-1:]
        first = marks[0][2]
        if self._cuda:
            marks[-1][2].synchronize()
            times = [first.elapsed_time(mark[2]) / 1e3 for mark in marks]
        else:
            times = [mark[2] - first for mark in marks]
        return [Lap(*marks[n][:2], times[n], times[n + 1]) for n in range(len(marks) - 1)]
