"""The all-to-all of context parallelism and of expert parallelism."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.stopwatch import Stopwatch

Splits = list[int] | None  # the rows for each rank, where they are not equal


class Exchange:
    """Without a group, a rank gets back what it sends. That is how one rank is profiled alone."""

    def __init__(
        self,
        watch: Stopwatch,
        axis: Literal["cp", "ep"],
        size: int = 1,
        rank: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.watch = watch
        self.axis = axis
        self.size = size
        self.rank = rank
        self.group = group

    def __call__(self, x: Tensor, sent: Splits = None, received: Splits = None) -> Tensor:
        """Send each rank its run of rows, and return those that arrive, in the ranks' order."""
        return _AllToAll.apply(x, self, sent, received)

    def send(self, x: Tensor, sent: Splits = None, received: Splits = None) -> Tensor:
        """The same, outside autograd."""
        x = x.contiguous()
        if self.group is None:
            return x.view_as(x)
        arrived = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        with self.watch.aside(self.axis):
            dist.all_to_all_single(arrived, x, received, sent, self.group)
        return arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange, sent: Splits, received: Splits) -> Tensor:
        ctx.call = exchange, sent, received
        return exchange.send(x.detach(), sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        exchange, sent, received = ctx.call
        return exchange.send(grad, received, sent), None, None, None
