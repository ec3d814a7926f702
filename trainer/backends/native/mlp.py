"""The feed-forward half of a layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.mlp import MlpBlock
from trainer.nn import fused
from trainer.nn.batch import Batch
from trainer.nn.linear import Rebuild
from trainer.nn.residual import ResidualUnit


class Mlp(ResidualUnit):
    block: MlpBlock

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        if self.block.activation == "swiglu":
            return swiglu(wide, self.context.compiled, self.rebuilds_inputs)
        activate = partial(F.gelu, wide[0], approximate="tanh")
        return activate(), activate if self.rebuilds_inputs else None


def swiglu(wide: Sequence[Tensor], compiled: bool, rebuilt: bool) -> tuple[Tensor, Rebuild]:
    """Activate the gate's and the up projection's results, which come apart or side by side.

    They may be overwritten, unless the result is to be `rebuilt` from them.
    """
    if wide[0].is_cpu and wide[0].dtype == torch.float32 and not compiled:
        activate = partial(_CpuSwiGlu.apply, rebuilt, *wide)
    else:
        activate = partial(_SwiGlu.apply, compiled, *wide)
    return activate(), activate if rebuilt else None


def _halves(wide: Sequence[Tensor]) -> Sequence[Tensor]:
    return wide if len(wide) == 2 else wide[0].chunk(2, 1)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiled: bool, *wide: Tensor) -> Tensor:
        ctx.compiled = compiled
        ctx.save_for_backward(*wide)
        gate, up = _halves(wide)
        return fused.swiglu(gate, up) if compiled else F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = _halves(wide := ctx.saved_tensors)
        if ctx.compiled:
            return None, *fused.swiglu_backward(grad, gate, up).chunk(len(wide), 1)
        grad_gate, grad_up = _halves(grads := [torch.empty_like(each) for each in wide])
        torch.mul(grad, up, out=grad_gate)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        return None, *grads


def _silu_and_slope(gate: Tensor, silu: Tensor, slope: Tensor) -> None:
    """Write both from one sigmoid. `silu` may be `gate` itself."""
    torch.mul(gate, torch.sigmoid(gate, out=slope), out=silu)
    torch.lerp(silu, silu.new_ones(()), slope, out=slope)


class _CpuSwiGlu(torch.autograd.Function):
    """An exponential costs a CPU as much as five multiplications, so this takes one, not three.

    It writes the result's two derivatives over its inputs, and stashes those. Where the inputs
    must be `kept`, the backward finds the same derivatives again.
    """

    @staticmethod
    def forward(ctx: Any, kept: bool, *wide: Tensor) -> Tensor:
        ctx.kept = kept
        (gate, up) = _halves(wide)
        if kept or not any(ctx.needs_input_grad):
            y = gate.sigmoid().mul_(gate).mul_(up)
        else:
            _silu_and_slope(gate, gate, slope := torch.empty_like(gate))
            y = gate * up
            up.mul_(slope)
        ctx.save_for_backward(*wide)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_up, by_gate = _halves(wide := ctx.saved_tensors)
        grad_gate, grad_up = _halves(grads := [torch.empty_like(each) for each in wide])
        if ctx.kept:
            gate, up = _halves(wide)
            _silu_and_slope(gate, grad_up, grad_gate)
            by_up = grad_up
            by_gate = grad_gate.mul_(up)
        torch.mul(by_gate, grad, out=grad_gate)
        torch.mul(by_up, grad, out=grad_up)
        return None, *grads
