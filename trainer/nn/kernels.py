"""RMSNorm, SwiGLU and RoPE, written to stash little and to pass over memory seldom."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.architecture import Architecture
from trainer.nn.batch import Batch
from trainer.nn.unit import Workshop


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
        grad, gain = grad.float().contiguous(), weight.float()
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x.float(), gain.shape, torch.zeros_like(scale), scale, gain, None, wanted
        )
        # LayerNorm's fused backward, less the term that comes from subtracting the mean.
        grad_x.add_((grad @ gain).unsqueeze(-1).mul_(scale), alpha=1 / x.shape[-1])
        return grad_x.to(x.dtype), grad_gain, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad)


def rope_frequencies(shape: Architecture) -> Tensor:
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    if (scaling := shape.rope_scaling) is None:
        return frequencies
    turns = scaling.original_positions * frequencies / (2 * math.pi)
    span = scaling.high_freq_factor - scaling.low_freq_factor
    unchanged = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, unchanged)


class Rotary:
    """Turns each head of a (sequences, seq_len, heads, head_dim) tensor by its position."""

    def __init__(self, shop: Workshop) -> None:
        assert shop.model.architecture
        positions = torch.arange(shop.config.data.seq_len, dtype=torch.float32)
        angles = torch.outer(positions, rope_frequencies(shop.model.architecture)).unsqueeze(1)
        self._cos = angles.cos().repeat(1, 1, 2).to(shop.device, shop.dtype)
        self._sin = angles.sin().to(shop.device, shop.dtype)

    def __call__(self, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return _Rotate.apply(q, k, self, batch)

    def turn(self, q: Tensor, k: Tensor, batch: Batch, direction: int) -> tuple[Tensor, Tensor]:
        cos, sin = self._cos, self._sin
        if batch.documents is not None:
            cos, sin = cos[batch.positions], sin[batch.positions]

        def turned(x: Tensor) -> Tensor:
            out = x * cos
            (low, high), (out_low, out_high) = x.chunk(2, -1), out.chunk(2, -1)
            out_low.addcmul_(high, sin, value=-direction)
            out_high.addcmul_(low, sin, value=direction)
            return out

        return turned(q), turned(k)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, rotary: Rotary, batch: Batch) -> tuple[Tensor, ...]:
        ctx.call = rotary, batch
        return rotary.turn(q, k, batch, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotary, batch = ctx.call
        return *rotary.turn(*grads, batch, -1), None, None
