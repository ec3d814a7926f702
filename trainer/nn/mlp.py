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
            activate = partial(SwiGlu.apply, self.context.compiled, *wide)
        else:
            activate = partial(F.gelu, wide[0], approximate="tanh")
        return activate(), activate if self.rebuilds_inputs else None


def _halves(wide: Sequence[Tensor]) -> Sequence[Tensor]:
    return wide if len(wide) == 2 else wide[0].chunk(2, 1)


class SwiGlu(torch.autograd.Function):
    """It takes the gate's result and the up projection's, either apart or side by side."""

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
