"""Causal attention on a CPU, in tiles that leave out most of the masked pairs.

PyTorch's CPU kernel works on 512 keys at a time, and so computes all pairs of a short document.
"""

from typing import Any

import torch
from torch import Tensor

_TILE = 64
_SHORTEST, _LONGEST = 256, 1024  # outside these lengths, tiles gain little or nothing


def gains_from_tiles(q: Tensor) -> bool:
    """`q` is (sequences, heads, tokens, head_dim). In bf16 each tile would add a rounding."""
    real = type(q) is Tensor  # a trace on fake tensors counts the plain kernel
    return real and q.is_cpu and q.dtype == torch.float32 and _SHORTEST <= q.shape[2] <= _LONGEST


def _joined(tiles: list[Tensor]) -> Tensor:
    """Join along the tokens, which come before the heads in memory."""
    return torch.cat([tile.transpose(1, 2) for tile in tiles], 1).transpose(1, 2)


class TiledAttention(torch.autograd.Function):
    """It takes and stashes what `scaled_dot_product_attention` does, grouped heads included."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each tile of queries gets the keys up to its end."""
        length = q.shape[2]
        tiles = []
        barred = q.new_full((_TILE, length + _TILE), -torch.inf).triu_(length + 1)
        for start in range(0, length, _TILE):
            stop = min(length, start + _TILE)
            mask = barred[: stop - start, length - start : length - start + stop]
            tiles.append(
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                    q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], attn_mask=mask
                )
            )
        out, log_sums = (_joined(list(parts)) for parts in zip(*tiles, strict=True))
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        """Each tile of keys gets the queries from its start on, for which it is causal again."""
        q, k, v, out, log_sums = ctx.saved_tensors
        grad_q = torch.zeros_like(q)
        grad_k = torch.empty_like(k)
        grad_v = torch.empty_like(v)
        for start in range(0, q.shape[2], _TILE):
            later = (..., slice(start, None), slice(None))
            own = slice(start, start + _TILE)
            inputs = grad[later], q[later], k[:, :, own], v[:, :, own], out[later]
            part, grad_k[:, :, own], grad_v[:, :, own] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                    *inputs, log_sums[:, :, start:], 0.0, True
                )
            )
            grad_q[later].add_(part)
        return grad_q, grad_k, grad_v
