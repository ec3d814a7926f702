"""The attention half of a layer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.backends.native.rope import FusedRotate, Rotary
from trainer.models.blocks.attention import AttentionBlock
from trainer.models.units import UnitSpec
from trainer.nn.attention.decoding import over_kept_keys
from trainer.nn.attention.kernels import fused, unfused
from trainer.nn.attention.keys import exchange_past
from trainer.nn.batch import Batch
from trainer.nn.linear import Rebuild
from trainer.nn.norm import rms_norm
from trainer.nn.residual import ResidualUnit
from trainer.nn.unit import RankContext


class Attention(ResidualUnit):
    block: AttentionBlock

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        tables = self.block.head_dim, context.seq_len, context.device, context.dtype
        self.rotary = self.block.rope and context.shared(Rotary, self.block.rope, *tables)

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        heads = self._heads(wide, batch)
        cp = self.context.cp
        if cp.size == 1:
            return self._attend(*heads, batch)
        assert batch.whole
        heads = self._exchanged(*heads)
        y = self._attend(*heads, batch.whole)[0].view(len(batch.tokens), cp.size, -1)
        y = cp(y.transpose(0, 1)).view(cp.size, batch.tokens.numel(), -1)
        return y.transpose(0, 1).flatten(1), None

    def _heads(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as (sequences, positions, heads, head_dim)."""
        block = self.block
        shape = (*batch.tokens.shape, -1, self.block.head_dim)
        if block.qk_norm:
            q, k = (
                rms_norm(x.view(shape), self.own[f"{name}_norm.weight"], block.stream.norm_eps)
                for name, x in zip("qk", wide, strict=False)
            )
            wide = q.view_as(wide[0]), k.view_as(wide[1]), wide[2]
        if self.rotary and self.context.compiled:
            widths = [len(self.own[f"{name}_proj.weight"]) for name in "qkv"]
            wide = FusedRotate.apply(self.rotary, batch, widths, *wide)
        q, k, v = (x.view(shape) for x in wide)
        if self.rotary and not self.context.compiled:
            q, k = self.rotary(q, k, batch)
        return q, k, v

    def _exchanged(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Trade all heads at this cp rank's positions for its share of them at all positions."""
        cp = self.context.cp
        if (copies := cp.size // k.shape[2]) > 1:
            k = k.repeat_interleave(copies, 2)
            v = v.repeat_interleave(copies, 2)
        shares = [x.unflatten(2, (cp.size, -1)).movedim(2, 0) for x in (q, k, v)]
        arrived = cp(torch.cat(shares, 3)).movedim(0, 1).flatten(1, 2)
        q, k, v = arrived.split([share.shape[3] for share in shares], 2)
        return q, k, v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> tuple[Tensor, Rebuild]:
        if batch.kept is not None:
            return over_kept_keys(self.name, q, k, v, batch, self.block.window), None
        past = exchange_past(self.context.step, batch, self.name, k, v)
        inputs = q, k, v, batch, self.block.window, past
        if self.block.stream.fused:
            runs = fused(*inputs)
            joined = partial(torch.cat, runs)  # the kernel has stashed the runs already
            return (runs[0], None) if len(runs) == 1 else (joined(), joined)
        if self.selective:
            return checkpoint(unfused, *inputs, use_reentrant=False, preserve_rng_state=False), None
        return unfused(*inputs), None
