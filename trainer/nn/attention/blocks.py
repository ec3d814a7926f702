"""Attention over a tree on a CPU, with no mask and no gathered keys.

In depth-first order, the queries that see a token are the tokens from it up to its last descendant.
So the visible pairs are a few rectangles, whose results are merged by their logsumexps.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn.attention.paths import subtree_ends

# The kernel also computes the pairs above the diagonal, so a longer run of keys is halved.
_LONGEST_DIAGONAL = 96


class Block(NamedTuple):
    queries: slice
    keys: slice

    @property
    def is_causal(self) -> bool:
        return bool(self.queries.start == self.keys.start)


def blocks_of(tree: TokenTree, device: torch.device) -> list[Block]:
    """Each visible pair is in one block. The rounding is in none."""
    ends = subtree_ends(tree)[: tree.edges[-1]]
    edges = np.flatnonzero(np.diff(ends, prepend=-1, append=-1)).tolist()
    return [
        block for start, stop in pairwise(edges) for block in _halved(start, stop, int(ends[start]))
    ]


def _halved(start: int, stop: int, end: int) -> Iterator[Block]:
    """The blocks of a run of keys that the queries up to `end` see."""
    if stop - start <= _LONGEST_DIAGONAL:
        yield Block(slice(start, end), slice(start, stop))
        return
    middle = (start + stop) // 2
    yield from _halved(start, middle, stop)
    yield from _halved(middle, stop, stop)
    if stop < end:
        yield Block(slice(stop, end), slice(start, stop))


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x[None].transpose(1, 2) for x in tensors]


class BlockAttention(torch.autograd.Function):
    """Its tensors are (tokens, heads, head_dim). It stashes what a flash kernel does."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[Block]) -> Tensor:
        out = q.new_zeros(q.shape, dtype=torch.float32)
        logsumexp = out.new_full(q.shape[:2], -torch.inf)
        queries, keys, values, outs, totals = _by_head(q, k, v, out, logsumexp)
        for block in blocks:
            rows, columns = block
            part, own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                queries[:, :, rows],
                keys[:, :, columns],
                values[:, :, columns],
                0.0,
                block.is_causal,
            )
            total = totals[:, :, rows]
            torch.logaddexp(total, own, out=total)
            outs[:, :, rows].lerp_(part.float(), own.sub_(total).exp_().unsqueeze(3))
        out = out.to(q.dtype)
        ctx.blocks = blocks
        ctx.save_for_backward(q, k, v, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged results, the kernel's backward gives each block's exact share."""
        q, k, v, out, logsumexp, grad = _by_head(*ctx.saved_tensors, grad.contiguous())
        grads = [x.new_zeros(x.shape, dtype=torch.float32) for x in ctx.saved_tensors[:3]]
        totals = _by_head(*grads)
        for block in ctx.blocks:
            rows = (slice(None), slice(None), block.queries)
            columns = (slice(None), slice(None), block.keys)
            inputs = grad[rows], q[rows], k[columns], v[columns], out[rows], logsumexp[rows]
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                *inputs, 0.0, block.is_causal
            )
            for total, part, own in zip(totals, parts, (rows, columns, columns), strict=True):
                total[own].add_(part)
        return *(each.to(q.dtype) for each in grads), None
