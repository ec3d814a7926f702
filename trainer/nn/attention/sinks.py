"""Attention sinks: each head has one more score in its softmax, which belongs to no key.

That scales a query's result by a *gate*, the sigmoid of its logsumexp less the sink. A flash
kernel's backward reads its stashed result only for the softmax's own term. So once that result is
scaled in place, the same backward is exact for the gated gradient, and no scores are stored.
"""

from typing import Any

import torch
from torch import Tensor


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
        margin = logsumexp - sinks
        out.data.mul_(margin.sigmoid().unsqueeze(-1))  # autograd must not see the change
        ctx.save_for_backward(out, margin)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, margin = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[2]:
            shares = (grad * out).sum(-1, dtype=torch.float32) * margin.neg().sigmoid()
            grad_sinks = -shares.flatten(0, -2).sum(0)
        gated = torch.mul(grad, margin.sigmoid().unsqueeze(-1), out=torch.empty_like(out))
        return gated, None, grad_sinks


def with_sinks(out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """`out` is (…, heads, head_dim), and must be the tensor that its kernel has stashed."""
    return _Gate.apply(out, logsumexp.detach(), sinks)


def attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor
) -> Tensor:
    """As `scaled_dot_product_attention`, causal unless it has a mask, but with the heads third.

    That function keeps the logsumexp to itself, so its kernels are called by name.
    """
    sequences, heads, queries, _ = q.shape
    is_causal = mask is None
    if q.is_cuda:
        bias = None if mask is None else mask.expand(sequences, heads, -1, -1)
        out, logsumexp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
            q, k, v, bias, True, is_causal=is_causal
        )
    else:
        out, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, is_causal=is_causal, attn_mask=mask
        )
    return with_sinks(out.transpose(1, 2), logsumexp[..., :queries].transpose(1, 2), sinks)
