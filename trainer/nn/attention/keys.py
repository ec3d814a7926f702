"""The keys and values that a tree's queries may see: those of its past, and then its own.

Tensors are (tokens, heads, head_dim). A kernel gets gathered copies. Those are never stashed, since
they grow as chains times path: the backward gathers them again.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import Run
from trainer.nn.batch import Batch, to_device
from trainer.nn.lending import with_past
from trainer.nn.step import StepContext

Rebuilt = tuple[Tensor, Callable[[], Tensor]]  # a tensor, and the function that makes it again


class Past(NamedTuple):
    """What a microbatch borrows, in a piece for each trunk."""

    keys: Sequence[Tensor] = ()
    values: Sequence[Tensor] = ()


NO_PAST = Past()


def exchange_past(step: StepContext, batch: Batch, name: Hashable, k: Tensor, v: Tensor) -> Past:
    """Lend a trunk's keys and values, and borrow its past's. These have a first dimension of 1."""
    tree = batch.tree
    if tree is None or not (tree.lends or tree.ancestors):
        return NO_PAST
    return Past(*with_past(step, batch, name, k.squeeze(0), v.squeeze(0)))


class Path(NamedTuple):
    """Runs of keys end to end. Only the runs stay on the device, and not the keys' indices."""

    start: int
    length: int
    runs: Tensor | None = None  # two rows: how far each is moved, and its length. None if adjacent

    @classmethod
    def of(cls, runs: Sequence[Run], device: torch.device) -> "Path":
        starts, stops = np.array(runs).T
        lengths = stops - starts
        shifts = stops - np.cumsum(lengths)
        are_adjacent = (shifts == shifts[0]).all()
        moved = None if are_adjacent else to_device(np.stack([shifts, lengths]), device)
        return cls(int(starts[0]), int(lengths.sum()), moved)

    def indices(self, device: torch.device) -> Tensor:
        if self.runs is None:
            return torch.arange(self.start, self.start + self.length, device=device)
        shifts = self.runs[0].repeat_interleave(self.runs[1], output_size=self.length)
        return shifts.add_(torch.arange(self.length, device=device))

    def gather(self, x: Tensor) -> Tensor:
        if self.runs is None:
            return x.narrow(0, self.start, self.length)
        return x.index_select(0, self.indices(x.device))

    def add(self, total: Tensor, grad: Tensor) -> None:
        """The reverse of `gather`. Each of these kernels adds in a fixed order on its device."""
        if self.runs is None:
            total.narrow(0, self.start, self.length).add_(grad)
        elif grad.is_cuda:
            total.index_put_((self.indices(grad.device),), grad.float(), accumulate=True)
        else:
            total.index_add_(0, self.indices(grad.device), grad.float())


class _Pool:
    """The keys, or the values. They are joined only while a forward or a backward needs them."""

    def __init__(self, pieces: Sequence[Tensor], copies: int, calls: int) -> None:
        self.lengths = [len(piece) for piece in pieces]
        self._pieces = [piece.detach() for piece in pieces]
        self._copies = copies
        self._calls = calls
        self._joined: Tensor | None = None
        self._total: Tensor | None = None

    def gather(self, path: Path) -> Tensor:
        if self._joined is None:
            self._joined = torch.cat(self._pieces) if self._pieces[1:] else self._pieces[0]
        gathered = path.gather(self._joined)
        if self._copies > 1:
            gathered = gathered.repeat_interleave(self._copies, 1)
        return gathered.detach()  # `rebuilding` knows a tensor by its base, so it must be no view

    def add_gradient(self, path: Path, grad: Tensor) -> None:
        """The calls' gradients are summed in fp32."""
        tokens = sum(self.lengths)
        if self._copies > 1:
            grad = grad.unflatten(1, (-1, self._copies)).sum(2, dtype=torch.float32)
        if self._calls == 1 and path.runs is None and path.length == tokens:
            self._total = grad
            return
        if self._total is None:
            self._total = grad.new_zeros(tokens, *grad.shape[1:], dtype=torch.float32)
        path.add(self._total, grad)

    def release(self) -> Tensor | None:
        """Free all but the pieces, and return the gradient if there is one."""
        total = self._total
        self._total = self._joined = None
        return total


class _Open(torch.autograd.Function):
    """Gives an empty handle. Its backward follows those of all the calls that gather by it."""

    @staticmethod
    def forward(ctx: Any, pool: _Pool, *pieces: Tensor) -> Tensor:
        ctx.pool = pool
        return pieces[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pool = ctx.pool
        ctx.pool = None  # a pending W may keep the graph
        return None, *pool.release().split(pool.lengths)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, pool: _Pool, path: Path) -> Tensor:
        ctx.call = pool, path
        return pool.gather(path)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        pool, path = ctx.call
        ctx.call = None
        pool.add_gradient(path, grad)
        return None, None, None


class Keys:
    """Serves so many `calls` of a kernel, each with `copies` of every head."""

    def __init__(self, k: Tensor, v: Tensor, past: Past, calls: int, copies: int = 1) -> None:
        both = [*past.keys, k], [*past.values, v]
        self._pools = [_Pool(pieces, copies, calls) for pieces in both]
        self._handles = [_Open.apply(p, *own) for p, own in zip(self._pools, both, strict=True)]
        self._left = calls

    @contextmanager
    def gathered(self, path: Path, *others: Rebuilt) -> Iterator[list[Tensor]]:
        """Yield a path's keys and values. Neither they nor the `others` are stashed."""
        rebuilt: list[Rebuilt] = [
            (_Gather.apply(handle, pool, path), partial(pool.gather, path))
            for handle, pool in zip(self._handles, self._pools, strict=True)
        ]
        with rebuilding(*rebuilt, *others):
            yield [tensor for tensor, _ in rebuilt]
        self._left -= 1
        if not self._left:
            for pool in self._pools:
                pool.release()


@contextmanager
def rebuilding(*pairs: Rebuilt) -> Iterator[None]:
    """A kernel that would stash one of these tensors, or a view of it, stashes its function."""
    makers = {id(tensor): make for tensor, make in pairs}  # the hooks must not keep the tensors

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        make = makers.get(id(tensor if tensor._base is None else tensor._base))
        if make is None:
            kept = tensor.detach()  # a result that kept its graph would never be freed
            return lambda: kept
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: make().as_strided(*view)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        yield
