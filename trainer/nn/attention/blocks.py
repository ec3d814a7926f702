"""Attention over a tree on a CPU, with no mask and no gathered keys.

In depth-first order, the queries that see a token are the tokens from it up to its last descendant.
Those that see a token of the past are the first so many. So the visible pairs are a few rectangles,
whose results are merged by their logsumexps.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn.attention.paths import subtree_ends

_TILE = 64  # the kernel is fastest on multiples of so many keys
# It also computes the pairs above the diagonal, so a run of more tiles than this is halved.
_DIAGONAL_TILES = 3


class Block(NamedTuple):
    queries: slice
    piece: int  # which of the past's pieces has the keys; after those comes the tree's own
    keys: slice
    is_causal: bool = False


def blocks_of(tree: TokenTree, device: torch.device) -> list[Block]:
    """Each visible pair is in one block. The rounding is in none."""
    lengths = [each.nodes for each in tree.ancestors if each.nodes]
    ends = subtree_ends(tree)[: tree.past + tree.edges[-1]]
    *borrowed, own = np.split(ends, np.cumsum(lengths, dtype=int))
    blocks = [block for run in _runs(own) for block in _halved(len(borrowed), *run)]
    for piece, seen in enumerate(borrowed):
        blocks += [Block(slice(0, end), piece, slice(*keys)) for *keys, end in _runs(seen) if end]
    return blocks


def _runs(ends: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the start and stop of each run of keys whose queries have one end, and that end."""
    edges = np.flatnonzero(np.diff(ends, prepend=-1, append=-1)).tolist()
    for start, stop in pairwise(edges):
        yield start, stop, int(ends[start])


def _halved(piece: int, start: int, stop: int, end: int) -> Iterator[Block]:
    """The blocks of a run of the tree's own keys that the queries up to `end` see."""
    if stop - start <= _DIAGONAL_TILES * _TILE:
        yield Block(slice(start, end), piece, slice(start, stop), is_causal=True)
        return
    middle = start + round((stop - start) / 2 / _TILE) * _TILE
    yield from _halved(piece, start, middle, stop)
    yield from _halved(piece, middle, stop, stop)
    if stop < end:
        yield Block(slice(stop, end), piece, slice(start, stop))


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x[None].transpose(1, 2) for x in tensors]


class BlockAttention(torch.autograd.Function):
    """Its tensors are (tokens, heads, head_dim): the queries, the pieces of the keys, and those of
    the values. It stashes what a flash kernel does, and the pieces stay where they are. It returns
    the result, and its logsumexp."""

    @staticmethod
    def forward(
        ctx: Any, blocks: Sequence[Block], q: Tensor, *pieces: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(q.shape, dtype=torch.float32)
        logsumexp = out.new_full(q.shape[:2], -torch.inf)
        queries, outs, totals = _by_head(q, out, logsumexp)
        keys, values = _halves(_by_head(*pieces))
        for rows, piece, columns, is_causal in blocks:
            part, own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                queries[:, :, rows],
                keys[piece][:, :, columns],
                values[piece][:, :, columns],
                0.0,
                is_causal,
            )
            total = totals[:, :, rows]
            torch.logaddexp(total, own, out=total)
            outs[:, :, rows].lerp_(part.float(), own.sub_(total).exp_().unsqueeze(3))
        out = out.to(q.dtype)
        ctx.blocks = blocks
        ctx.save_for_backward(out, logsumexp, q, *pieces)
        ctx.mark_non_differentiable(logsumexp)
        return out, logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged results, the kernel's backward gives each block's exact share."""
        saved = ctx.saved_tensors
        grad, out, logsumexp, q, *pieces = _by_head(grad.contiguous(), *saved)
        keys, values = _halves(pieces)
        grads = [x.new_zeros(x.shape, dtype=torch.float32) for x in saved[2:]]
        grad_q, *grad_pieces = _by_head(*grads)
        grad_keys, grad_values = _halves(grad_pieces)
        for block in ctx.blocks:
            rows = (slice(None), slice(None), block.queries)
            columns = (slice(None), slice(None), block.keys)
            k = keys[block.piece][columns]
            v = values[block.piece][columns]
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                grad[rows], q[rows], k, v, out[rows], logsumexp[rows], 0.0, block.is_causal
            )
            grad_q[rows].add_(parts[0])
            grad_keys[block.piece][columns].add_(parts[1])
            grad_values[block.piece][columns].add_(parts[2])
        return None, *(each.to(q.dtype) for each in grads)


def _halves(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    middle = len(tensors) // 2
    return tensors[:middle], tensors[middle:]
