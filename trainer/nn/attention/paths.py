"""Attention over a tree, in which a run of queries attends to the gathered keys of its path.

Tensors are (tokens, heads, head_dim). The gathered copies are never stashed, since they grow as
chains times path: the backward gathers them again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import Run, TokenTree
from trainer.models.blocks.paths import GATHERED_KEYS_PER_TOKEN, MASKED_QUERIES
from trainer.nn.attention.flash import Kernel, Spans
from trainer.nn.batch import Batch, to_device

_MASK_ALIGNMENT = 16  # or CUDA's kernel would stash an aligned copy


def subtree_ends(tree: TokenTree) -> np.ndarray:
    """A token is seen by those from it up to its end. One that only rounds up sees itself."""
    return np.maximum(tree.edges[tree.document_ranges[1]], np.arange(len(tree)) + 1)


def _ends_on(tree: TokenTree, device: torch.device) -> Tensor:
    return to_device(subtree_ends(tree), device)


def visible(
    batch: Batch, window: int | None, queries: slice = slice(None), keys: Tensor | None = None
) -> Tensor:
    """Whether each of a tree's queries sees each key, as (queries, keys)."""
    index = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    keys = index if keys is None else keys
    rows = index[queries, None]
    seen = (keys <= rows) & (rows < batch.derived(_ends_on)[keys])
    if window:
        depths = batch.positions[0]
        seen &= depths[keys] > depths[queries, None] - window
    return seen


class _Path(NamedTuple):
    """Runs of tokens end to end. Only the runs stay on the device, and not the tokens' indices."""

    runs: Tensor  # two rows: how far each is moved, and its length
    length: int

    @classmethod
    def of(cls, runs: Sequence[Run], device: torch.device) -> "_Path":
        starts, stops = np.array(runs).T
        lengths = stops - starts
        shifts = stops - np.cumsum(lengths)
        return cls(to_device(np.stack([shifts, lengths]), device), int(lengths.sum()))

    def indices(self) -> Tensor:
        shifts = self.runs[0].repeat_interleave(self.runs[1], output_size=self.length)
        return shifts.add_(torch.arange(self.length, device=shifts.device))

    def gather(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.indices())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, path: _Path) -> tuple[Tensor, Tensor]:
        ctx.call = path, len(k)
        index = path.indices()
        return k.index_select(0, index), v.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        path, tokens = ctx.call
        index = path.indices()

        def summed(grad: Tensor) -> Tensor:
            total = grad.new_zeros(tokens, *grad.shape[1:], dtype=torch.float32)
            if grad.is_cuda:  # each is the one that adds in a fixed order on its device
                total.index_put_((index,), grad.float(), accumulate=True)
            else:
                total.index_add_(0, index, grad.float())
            return total.to(grad.dtype)

        return *map(summed, grads), None


@contextmanager
def _rebuilding(*pairs: tuple[Tensor, Callable[[], Tensor]]) -> Iterator[None]:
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


@contextmanager
def _gathered(
    k: Tensor, v: Tensor, path: _Path, *others: tuple[Tensor, Callable[[], Tensor]]
) -> Iterator[tuple[Tensor, Tensor]]:
    keys, values = _Gather.apply(k, v, path)
    with _rebuilding(
        (keys, partial(path.gather, k.detach())),
        (values, partial(path.gather, v.detach())),
        *others,
    ):
        yield keys, values


def _last(runs: Sequence[Run], count: int) -> list[Run]:
    """The last so many tokens of a path."""
    kept = []
    for start, stop in reversed(runs):
        if count > 0:
            kept.append((max(start, stop - count), stop))
        count -= stop - start
    return kept[::-1]


class _Chain(NamedTuple):
    queries: int
    keys: int
    runs: list[Run]


def _chains(tree: TokenTree, window: int | None) -> Iterator[_Chain]:
    lengths = np.diff(tree.edges).tolist()
    for length, depth, path in zip(lengths, tree.depths.tolist(), tree.paths, strict=True):
        if length:
            keys = length + (min(depth, window - 1) if window else depth)
            yield _Chain(length, keys, _last(path, keys))
    if rounding := len(tree) - int(tree.edges[-1]):
        yield _Chain(rounding, rounding, [(len(tree) - rounding, len(tree))])


class _Call(NamedTuple):
    queries: int
    spans: Spans
    path: _Path


def _calls(tree: TokenTree, device: torch.device, window: int | None) -> list[_Call]:
    """Each call takes as many neighbouring chains as the bound on its keys allows."""
    groups: list[list[_Chain]] = []
    room = 0
    for chain in _chains(tree, window):
        if chain.keys > room:
            groups.append([])
            room = GATHERED_KEYS_PER_TOKEN * len(tree)
        groups[-1].append(chain)
        room -= chain.keys
    calls = []
    for chains in groups:
        queries, keys, paths = zip(*chains, strict=True)
        path = _Path.of([run for runs in paths for run in runs], device)
        calls.append(_Call(sum(queries), Spans.of(queries, keys, device), path))
    return calls


def by_chains(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None
) -> list[Tensor]:
    """Attend with a kernel for varying lengths, which is causal from the lower right."""

    def attend(queries: Tensor, call: _Call) -> Tensor:
        with _gathered(k, v, call.path) as (keys, values):
            return kernel(queries, keys, values, call.spans, window).flatten(1)

    calls = batch.derived(_calls, window)
    return list(map(attend, q.split([call.queries for call in calls]), calls))


def _paths_of_runs(tree: TokenTree, device: torch.device, window: int | None) -> list[_Path]:
    """A run's tokens have no ancestor before the run that its first token does not have."""
    size = MASKED_QUERIES[device.type]
    paths = []
    for start in range(0, len(tree), size):
        runs = []
        if depth := int(tree.positions[start]):
            path = tree.paths[tree.document_ranges[0, start]]
            runs = [(first, min(stop, start)) for first, stop in path if first < start]
            if window:
                shallowest = tree.positions[start : min(start + size, tree.edges[-1])].min()
                runs = _last(runs, depth - int(shallowest) + window - 1)
        paths.append(_Path.of([*runs, (start, min(start + size, len(tree)))], device))
    return paths


def under_masks(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None
) -> list[Tensor]:
    """Attend with a kernel that takes a mask, on runs of a fixed number of queries."""
    size = MASKED_QUERIES[q.device.type]
    dtype = q.dtype

    def mask_of(start: int, path: _Path) -> Tensor:
        seen = visible(batch, window, slice(start, start + size), path.indices())
        width = path.length + -path.length % _MASK_ALIGNMENT
        mask = seen.new_full((len(seen), width), -torch.inf, dtype=dtype)
        mask[:, : path.length].masked_fill_(seen, 0)
        return mask

    def attend_run(queries: Tensor, start: int, path: _Path) -> Tensor:
        mask = mask_of(start, path)
        with _gathered(k, v, path, (mask, partial(mask_of, start, path))) as (keys, values):
            return attend(queries[None], keys[None], values[None], mask[:, : path.length])

    paths = batch.derived(_paths_of_runs, window)
    return list(map(attend_run, q.split(size), range(0, len(q), size), paths))
