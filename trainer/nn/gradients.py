"""Weight gradients go straight into fp32 accumulators, at once or later, in W."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

Job = Callable[[], None]


class WeightWork:
    """Takes the weight-gradient half of each layer's backward."""

    def __init__(self) -> None:
        self._deferred: list[Job] | None = None

    def submit(self, job: Job) -> None:
        if self._deferred is None:
            job()
        else:
            self._deferred.append(job)

    @contextmanager
    def deferring(self) -> Iterator[list[Job]]:
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None


def attach_accumulator(param: Tensor, total: Tensor) -> None:
    """From now on `total` also receives whatever autograd itself computes for `param`."""
    vars(param)["accumulator"] = total
    param.register_post_accumulate_grad_hook(_drain)


def accumulator(param: Tensor) -> Tensor:
    return vars(param)["accumulator"]


def _drain(param: Tensor) -> None:
    if param.grad is not None:
        accumulator(param).add_(param.grad)
        param.grad = None
