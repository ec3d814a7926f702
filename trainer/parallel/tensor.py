"""The collectives around a tensor-parallel region. Hidden states are (tokens, features)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.stopwatch import Stopwatch


class TensorParallel:
    """Without a group, the collectives only give the right shapes: that is how one tp rank's
    arithmetic is profiled alone."""

    def __init__(
        self,
        watch: Stopwatch,
        size: int = 1,
        rank: int = 0,
        sequence_parallel: bool = False,
        group: dist.ProcessGroup | None = None,
        overlap: bool = False,
    ) -> None:
        self.watch = watch
        self.size = size
        self.rank = rank
        self.group = group
        self.sequence_parallel = sequence_parallel and size > 1
        self.overlap = overlap and group is not None

    def own_tokens(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.size)[self.rank] if self.sequence_parallel else whole

    def all_tokens(self, own: Tensor) -> Tensor:
        return self.concatenate(own) if self.sequence_parallel else own

    def concatenate(self, own: Tensor) -> Tensor:
        if self.group is None:
            return torch.cat([own] * self.size)
        whole = own.new_empty(self.size * own.shape[0], *own.shape[1:])
        with self.watch.aside("tp"):
            dist.all_gather_into_tensor(whole, own.contiguous(), self.group)
        return whole

    def sum(self, partial: Tensor) -> Tensor:
        """This rank's tokens of the sum over tp. May overwrite `partial`."""
        if self.group is None:
            return self.own_tokens(partial)
        with self.watch.aside("tp"):
            if not self.sequence_parallel:
                dist.all_reduce(partial, group=self.group)
                return partial
            own = torch.empty_like(self.own_tokens(partial))
            dist.reduce_scatter_tensor(own, partial, group=self.group)
        return own

    def start_all_tokens(self, own: Tensor) -> Callable[[], Tensor]:
        """Start `all_tokens` beside the work that follows. The returned function waits for it."""
        if not self.sequence_parallel:
            return lambda: own
        whole = own.new_empty(self.size * own.shape[0], *own.shape[1:])
        work = dist.all_gather_into_tensor(whole, own.contiguous(), self.group, async_op=True)
        return lambda: self._after(work, whole)

    def start_sum(self, partial: Tensor) -> Callable[[], Tensor]:
        """The same for `sum`."""
        if self.sequence_parallel:
            own = torch.empty_like(self.own_tokens(partial))
            work = dist.reduce_scatter_tensor(own, partial, group=self.group, async_op=True)
        else:
            own = partial
            work = dist.all_reduce(partial, group=self.group, async_op=True)
        return lambda: self._after(work, own)

    def _after(self, work: Any, result: Tensor) -> Tensor:
        with self.watch.aside("tp"):
            work.wait()
        return result

    def leave(self, partial: Tensor) -> Tensor:
        """`sum`, for autograd."""
        return partial if self.size == 1 else _Leave.apply(partial, self)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, tp: TensorParallel) -> Tensor:
        ctx.tp = tp
        return tp.sum(partial.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.all_tokens(grad), None
