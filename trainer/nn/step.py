"""What a running unit may do beside returning its hidden state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from trainer.parallel.stopwatch import Stopwatch

Job = Callable[[], None]


class Collected(NamedTuple):
    losses: list[Tensor]
    metrics: list[tuple[str, Tensor]]


class StepContext:
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch
        self._deferred: list[Job] | None = None
        self._collected = Collected([], [])

    def defer(self, weight_gradient: Job) -> None:
        """Hand over the weight-gradient half of a backward. B runs it at once, and I keeps it."""
        if self._deferred is None:
            weight_gradient()
        else:
            self._deferred.append(weight_gradient)

    def add_loss(self, term: Tensor) -> None:
        """Add a scalar to what is minimized. Like the cross-entropy, it is a sum over tokens.

        Its backward always starts from a gradient of 1, so a unit applies any weight itself.
        """
        self._collected.losses.append(term)

    def record(self, name: str, value: Tensor) -> None:
        """Report a scalar. Its mean over a step and a stage is logged as `stage/N/<name>`."""
        self._collected.metrics.append((name, value.detach()))

    @contextmanager
    def deferring(self) -> Iterator[list[Job]]:
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def collect(self) -> Collected:
        """What units have added and recorded since the last call."""
        collected, self._collected = self._collected, Collected([], [])
        return collected
