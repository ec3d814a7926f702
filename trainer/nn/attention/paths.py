"""Attention over a tree, in which a run of queries attends to the gathered keys of its path.

Tensors are (tokens, heads, head_dim). Keys are numbered from the first of the tree's past on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import Run, TokenTree
from trainer.models.blocks.paths import GATHERED_KEYS_PER_TOKEN, MASKED_QUERIES
from trainer.nn.attention.flash import Kernel, Spans
from trainer.nn.attention.keys import NO_PAST, Keys, Past, Path
from trainer.nn.batch import Batch, to_device

MASK_ALIGNMENT = 16  # or CUDA's kernel would stash an aligned copy


def subtree_ends(tree: TokenTree) -> np.ndarray:
    """For each key, the end of the queries that see it. One that only rounds up sees itself."""
    readers = np.searchsorted(-tree.borrowed, -np.arange(tree.past))  # the documents that have it
    own = np.maximum(tree.edges[tree.document_ranges[1]], np.arange(len(tree)) + 1)
    return np.append(tree.edges[readers], own)


def _ends_and_depths(tree: TokenTree, device: torch.device) -> Tensor:
    depths = np.append(np.arange(tree.past), tree.positions)
    return to_device(np.stack([subtree_ends(tree), depths]), device)


def visible(
    batch: Batch, window: int | None, queries: slice = slice(None), keys: Tensor | None = None
) -> Tensor:
    """Whether each of a tree's queries sees each key, as (queries, keys)."""
    assert batch.tree is not None
    ends, depths = batch.derived(_ends_and_depths)
    index = torch.arange(len(ends), device=ends.device)
    keys = index if keys is None else keys
    rows = index[: len(batch.tree)][queries, None]
    seen = (keys - batch.tree.past <= rows) & (rows < ends[keys])
    if window:
        seen &= depths[keys] > batch.positions[0, queries, None] - window
    return seen


def _path_keys(tree: TokenTree, document: int) -> list[Run]:
    runs = tree.paths[document]
    if not (past := tree.past):
        return runs
    borrowed = int(tree.borrowed[document])
    return [(0, borrowed)] * bool(borrowed) + [(past + start, past + stop) for start, stop in runs]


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
    lengths = np.diff(tree.edges)
    for document in np.flatnonzero(lengths).tolist():
        length = int(lengths[document])
        depth = int(tree.depths[document])
        keys = length + (min(depth, window - 1) if window else depth)
        yield _Chain(length, keys, _last(_path_keys(tree, document), keys))
    if rounding := len(tree) - int(tree.edges[-1]):
        end = tree.past + len(tree)
        yield _Chain(rounding, rounding, [(end - rounding, end)])


class _Call(NamedTuple):
    queries: int
    spans: Spans
    path: Path


def _calls(tree: TokenTree, device: torch.device, window: int | None) -> list[_Call]:
    """Each call takes as many neighbouring chains as the bound on its keys allows."""
    groups: list[list[_Chain]] = []
    room = 0
    for chain in _chains(tree, window):
        if chain.keys > room:
            groups.append([])
            room = GATHERED_KEYS_PER_TOKEN * len(tree) + tree.past
        groups[-1].append(chain)
        room -= chain.keys
    calls = []
    for chains in groups:
        queries, keys, paths = zip(*chains, strict=True)
        path = Path.of([run for runs in paths for run in runs], device)
        calls.append(_Call(sum(queries), Spans.of(queries, keys, device), path))
    return calls


def by_chains(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    past: Past = NO_PAST,
) -> list[Tensor]:
    """Attend with a kernel for varying lengths, which is causal from the lower right."""
    calls = batch.derived(_calls, window)
    source = Keys(k, v, past, len(calls))

    def attend(queries: Tensor, call: _Call) -> Tensor:
        with source.gathered(call.path) as (keys, values):
            return kernel(queries, keys, values, call.spans, window).flatten(1)

    return list(map(attend, q.split([call.queries for call in calls]), calls))


def _paths_of_runs(tree: TokenTree, device: torch.device, window: int | None) -> list[Path]:
    """A run's tokens have no ancestor before the run that its first token does not have."""
    size = MASKED_QUERIES[device.type]
    paths = []
    for start in range(0, len(tree), size):
        own = tree.past + start, tree.past + min(start + size, len(tree))
        runs = []
        if depth := int(tree.positions[start]):
            path = _path_keys(tree, tree.document_ranges[0, start])
            runs = [(first, min(stop, own[0])) for first, stop in path if first < own[0]]
            if window:
                shallowest = tree.positions[start : min(start + size, tree.edges[-1])].min()
                runs = _last(runs, depth - int(shallowest) + window - 1)
        paths.append(Path.of([*runs, own], device))
    return paths


def under_masks(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    past: Past = NO_PAST,
) -> list[Tensor]:
    """Attend with a kernel that takes a mask, on runs of a fixed number of queries.

    On CUDA, that kernel would store the scores of grouped heads, so it gets copies of them.
    """
    size = MASKED_QUERIES[q.device.type]
    dtype = q.dtype
    paths = batch.derived(_paths_of_runs, window)
    source = Keys(k, v, past, len(paths), q.shape[1] // k.shape[1] if q.is_cuda else 1)

    def mask_of(start: int, path: Path) -> Tensor:
        seen = visible(batch, window, slice(start, start + size), path.indices(batch.tokens.device))
        width = path.length + -path.length % MASK_ALIGNMENT
        mask = seen.new_full((len(seen), width), -torch.inf, dtype=dtype)
        mask[:, : path.length].masked_fill_(seen, 0)
        return mask

    def attend_run(queries: Tensor, start: int, path: Path) -> Tensor:
        mask = mask_of(start, path)
        with source.gathered(path, (mask, partial(mask_of, start, path))) as (keys, values):
            return attend(queries[None], keys[None], values[None], mask[:, : path.length])

    return list(map(attend_run, q.split(size), range(0, len(q), size), paths))
