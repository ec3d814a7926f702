"""What a running unit may do beside returning its hidden state."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from trainer.config.schema import LossConfig
from trainer.losses.registry import loss_of
from trainer.nn.batch import Batch
from trainer.parallel.stopwatch import Stopwatch

Job = Callable[[], None]
T = TypeVar("T")


class Collected(NamedTuple):
    losses: list[Tensor]
    metrics: list[tuple[str, Tensor]]
    sums: list[tuple[str, Tensor]]
    kept: list[Any]  # the results of `cache_for_recompute`


class StepContext:
    def __init__(self, watch: Stopwatch, loss: LossConfig | None = None) -> None:
        self.watch = watch
        self.loss = loss_of(loss or LossConfig())
        self.router_scale = 0.0  # by which one layer's router loss for one sequence is multiplied
        self.choices: list[tuple[str, Batch, Tensor]] | None = None  # `verify` gives it a list
        self._deferred: list[Job] | None = None
        self._replayed: deque[Any] = deque()
        self._collected = Collected([], [], [], [])

    @property
    def defers(self) -> bool:
        return self._deferred is not None

    def defer(self, weight_gradient: Job) -> None:
        """Hand over the weight-gradient half of a backward. B runs it at once, and I keeps it."""
        if self._deferred is None:
            weight_gradient()
        else:
            self._deferred.append(weight_gradient)

    def add_loss(self, term: Tensor) -> None:
        """Add a scalar to what is minimized. It is divided by the divisor of the run's loss.

        Its backward always starts from a gradient of 1, so a unit applies any weight itself.
        """
        self._collected.losses.append(term)

    def record(self, name: str, value: Tensor) -> None:
        """Report a scalar. Its mean over a step and a stage is logged as `stage/N/<name>`."""
        self._collected.metrics.append((name, value.detach()))

    def accumulate(self, name: str, value: Tensor) -> None:
        """Add to a sum over the step's microbatches. A recomputation does not add again."""
        self._collected.sums.append((name, value.detach()))

    def record_routing(self, name: str, batch: Batch, indices: Tensor) -> None:
        """Tell `verify` what a router chose, with a row for each of this rank's tokens."""
        if self.choices is not None:
            self.choices.append((name, batch, indices))

    def cache_for_recompute(self, compute: Callable[[], T]) -> T:
        """`compute()`, except that a recomputation gets the result of the first forward."""
        if self._replayed:
            return self._replayed.popleft()
        self._collected.kept.append(result := compute())
        return result

    def replay(self, kept: Sequence[Any]) -> None:
        self._replayed = deque(kept)

    @contextmanager
    def deferring(self) -> Iterator[list[Job]]:
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def collect(self) -> Collected:
        """What units have added and recorded since the last call."""
        collected = self._collected
        self._collected = Collected([], [], [], [])
        return collected
