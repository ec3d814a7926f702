"""The feed-forward half of a layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.mlp import MlpBlock
from trainer.nn.batch import Batch
from trainer.nn.linear import Rebuild
from trainer.nn.residual import ResidualUnit


class Mlp(ResidualUnit):
    block: MlpBlock

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        gated = self.block.activation == "swiglu"
        activate = partial(SwiGlu.apply if gated else partial(F.gelu, approximate="tanh"), *wide)
        return activate(), activate if self.rebuilds_inputs else None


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
