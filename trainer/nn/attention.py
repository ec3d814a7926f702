"""The attention half of a layer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.models.blocks.attention import AttentionBlock
from trainer.models.units import UnitSpec
from trainer.nn.attention_kernels import fused, unfused
from trainer.nn.batch import Batch
from trainer.nn.linear import Rebuild
from trainer.nn.norm import rms_norm
from trainer.nn.residual import ResidualUnit
from trainer.nn.rope import Rotary
from trainer.nn.unit import RankContext


class Attention(ResidualUnit):
    block: AttentionBlock

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        tables = self.block.head_dim, context.seq_len, context.device, context.dtype
        self.rotary = self.block.rope and context.shared(Rotary, self.block.rope, *tables)

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        block = self.block
        q, k, v = (x.view(*batch.tokens.shape, -1, block.head_dim) for x in wide)
        if block.qk_norm:
            q = rms_norm(q, self.own["q_norm.weight"], block.stream.norm_eps)
            k = rms_norm(k, self.own["k_norm.weight"], block.stream.norm_eps)
        if self.rotary:
            q, k = self.rotary(q, k, batch)
        inputs = q, k, v, batch, block.window
        if block.stream.fused:
            runs = fused(*inputs)
            joined = partial(torch.cat, runs)  # the kernel has stashed the runs already
            return (runs[0], None) if len(runs) == 1 else (joined(), joined)
        if self.selective:
            return checkpoint(unfused, *inputs, use_reentrant=False, preserve_rng_state=False), None
        return unfused(*inputs), None
