"""What a running unit may do beside returning its hidden state."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from trainer.config.schema import LossConfig
from trainer.data.tree.microbatch import TokenTree
from trainer.losses.registry import loss_of
from trainer.nn.batch import Batch
from trainer.nn.lending import Borrow, Loan, TakeUp
from trainer.parallel.stopwatch import Stopwatch

Job = Callable[[], None]
T = TypeVar("T")


class Collected(NamedTuple):
    losses: list[Tensor]
    metrics: list[tuple[str, Tensor]]
    sums: list[tuple[str, Tensor]]
    kept: list[Any]  # the results of `cache_for_recompute`
    loans: list[Loan]


class StepContext:
    def __init__(self, watch: Stopwatch, loss: LossConfig | None = None) -> None:
        self.watch = watch
        self.loss = loss_of(loss or LossConfig())
        self.router_scale = 0.0  # by which one layer's router loss for one sequence is multiplied
        self.choices: list[tuple[str, Batch, Tensor]] | None = None  # `verify` gives it a list
        self._deferred: list[Job] | None = None
        self._replayed: deque[Any] = deque()
        self._loans: dict[tuple[TokenTree, Hashable], Loan] = {}
        self._collected = Collected([], [], [], [], [])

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

    def lend(self, batch: Batch, name: Hashable, *tensors: Tensor) -> None:
        """Keep tensors for the microbatch's descendants, if it has any, under a name that is
        unique on the rank. Its backward takes up their gradients, which are summed in fp32."""
        tree = batch.tree
        if tree is None or not tree.lends:
            return
        if batch.kept is not None:
            batch.kept[name] = tensors
            return

        def opened() -> Loan:
            loan = Loan(tree, name, tensors)
            self._loans[loan.key] = loan
            self._collected.loans.append(loan)
            return loan

        loan = self.cache_for_recompute(opened)
        if any(tensor.requires_grad for tensor in tensors):
            self.add_loss(TakeUp.apply(loan, *tensors))

    def borrow(self, batch: Batch, name: Hashable, *like: Tensor) -> list[tuple[Tensor, ...]]:
        """Return what each of the tree's ancestors has lent under this name.

        It needs a gradient if one of `like` does. So borrowing puts no frozen layer into the
        backward, whose collectives other replicas would not run.
        In generation, the only ancestor is the turn before.
        """
        if batch.kept is not None:
            return [batch.kept[name]] if batch.shares else []
        ancestors = batch.tree.ancestors if batch.tree is not None else ()
        return [Borrow.apply(self._loans[each.tree, name], *like) for each in ancestors]

    def close(self, loans: Iterable[Loan]) -> None:
        """Free lent tensors that nothing will read again."""
        for loan in loans:
            self._loans.pop(loan.key, None)
            loan.tensors = None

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
        self._collected = Collected([], [], [], [], [])
        return collected
