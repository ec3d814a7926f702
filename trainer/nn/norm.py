"""The norms, written to stash little and to pass over memory seldom."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.nn import fused


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda:
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RmsNorm.apply(x, weight, eps)


class _RmsNorm(torch.autograd.Function):
    """PyTorch has a fused RMSNorm for CUDA only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.float().contiguous()
        gain = weight.float()
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x.float(), gain.shape, torch.zeros_like(scale), scale, gain, None, wanted
        )
        # LayerNorm's fused backward, less the term that comes from subtracting the mean.
        grad_x.add_((grad @ gain).unsqueeze(-1).mul_(scale), alpha=1 / x.shape[-1])
        return grad_x.to(x.dtype), grad_gain, None


class FusedRmsNorm(torch.autograd.Function):
    """It also passes its input on, so that its backward can add the residual's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, scale = fused.rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        ctx.set_materialize_grads(False)
        return normed, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual: Tensor | None) -> tuple[Tensor | None, ...]:
        trained = ctx.needs_input_grad[1]
        grad = grad.contiguous()  # another layout would be compiled anew
        return *fused.rms_norm_backward(grad, residual, *ctx.saved_tensors, trained), None
