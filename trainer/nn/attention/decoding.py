"""Attention in generation. Each row's keys and values grow in place, and one call serves all rows.

They are kept as (rows, positions, heads, head_dim). A mask hides what lies past a query's position,
so a new prompt can take over the row of one that has ended.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn.attention.kernels import attend
from trainer.nn.attention.paths import MASK_ALIGNMENT
from trainer.nn.batch import Batch, to_device

_GROWTH = 256  # positions


class _Places(NamedTuple):
    """The kernel gets as many queries for each row. A shorter chain repeats its last."""

    rows: Tensor  # of each token, without the rounding
    queries: Tensor  # (rows, queries): their tokens
    results: Tensor  # each token's place among those queries
    end: int  # of the positions that are read


def _places(tree: TokenTree, device: torch.device) -> _Places:
    lengths = np.diff(tree.edges)
    rows = np.repeat(np.arange(tree.documents), lengths)
    widest = lengths.max()
    queries = tree.edges[:-1, None] + np.minimum(np.arange(widest), lengths[:, None] - 1)
    results = np.zeros(len(tree), np.int64)
    results[: len(rows)] = rows * widest + np.arange(len(rows)) - tree.edges[rows]
    longest = int(tree.lengths.max())
    return _Places(
        rows=to_device(rows, device),
        queries=to_device(queries, device),
        results=to_device(results, device),
        end=longest + -longest % MASK_ALIGNMENT,
    )


def _mask(
    tree: TokenTree, device: torch.device, window: int | None, group: int, dtype: torch.dtype
) -> Tensor:
    """Over the last positions that are read, for each query of each head of a `group`."""
    places = _places(tree, device)
    start = max(0, int(tree.depths.min()) - window + 1) if window else 0
    keys = torch.arange(start - start % MASK_ALIGNMENT, places.end, device=device)
    positions = to_device(tree.positions, device)[places.queries]
    positions = positions.repeat_interleave(group, 1)[:, None, :, None]
    seen = keys <= positions
    if window:
        seen &= keys > positions - window
    return torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)


def _with_room(kept: Tensor | None, own: Tensor, rows: int, end: int) -> Tensor:
    if kept is not None and end <= kept.shape[1]:
        return kept
    grown = own.new_zeros(rows, end + _GROWTH, *own.shape[1:])
    if kept is not None:
        grown[:, : kept.shape[1]] = kept
    return grown


def over_kept_keys(
    name: Hashable,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Keep the new keys and values under `name`, and attend as `kernels.fused` does.

    The heads that share a key become further queries of one head, so that no key is copied.
    """
    assert batch.kept is not None
    places = batch.derived(_places)
    rows, widest = places.queries.shape
    heads = k.shape[2]
    group = q.shape[2] // heads
    count = len(places.rows)
    earlier = batch.kept.get(name, (None, None))
    kept = tuple(
        _with_room(old, own[0], rows, places.end).index_put_(
            (places.rows, batch.positions[0, :count]), own[0, :count]
        )
        for old, own in zip(earlier, (k, v), strict=True)
    )
    batch.kept[name] = kept
    mask = batch.derived(_mask, window, group, q.dtype)
    keys, values = (x[:, places.end - mask.shape[3] : places.end] for x in kept)
    queries = q[0].unflatten(1, (heads, group)).transpose(1, 2)[places.queries].flatten(1, 2)
    if sinks is not None:
        sinks = sinks.view(heads, group).T.repeat(widest, 1)
    out = attend(queries, keys, values, mask, sinks).view(rows * widest, group, heads, -1)
    return out.transpose(1, 2).index_select(0, places.results).flatten(1)
