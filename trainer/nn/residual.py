"""What the units of a transformer have in common."""

from collections.abc import Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.residual import ResidualBlock
from trainer.models.units import UnitSpec
from trainer.nn.batch import Batch
from trainer.nn.linear import Linear, LoraProjections, Projections, Rebuild
from trainer.nn.norm import rms_norm
from trainer.nn.unit import RankContext, Unit


class StreamUnit(Unit):
    """A unit that reads or writes the residual stream."""

    def norm(self, x: Tensor) -> Tensor:
        weight, stream = self.own["norm.weight"], self.block.stream
        if stream.norm == "rms":
            return rms_norm(x, weight, stream.norm_eps)
        return F.layer_norm(x, weight.shape, weight, self.own["norm.bias"], stream.norm_eps)

    def dropout(self, x: Tensor, batch: Batch) -> Tensor:
        rate, tp = self.block.stream.dropout, self.context.tp
        if not rate or batch.draw is None:
            return x
        size = (batch.tokens.shape[1], self.block.stream.hidden)
        mask = batch.keep_mask(size, rate, self.name).flatten(0, 1)
        if tp.sequence_parallel:
            mask = tp.own_tokens(mask).clone()  # a view would stash the whole
        return x * mask / (1 - rate)


class ResidualUnit(StreamUnit):
    block: ResidualBlock

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        *columns, row = (each.name for each in self.block.projections)
        self.columns, self.row = self._projections(columns, True), self._projections([row], False)
        self.rebuilds_inputs = selective and self.block.stream.fused
        self._row_bias = f"{row}.bias"  # it is added once, after the sum over tp

    def _projections(self, names: list[str], column: bool) -> Projections:
        own, adapters = self.own, self.block.adapters
        maps = {
            n: Linear(own[f"{n}.weight"], own.get(f"{n}.bias") if column else None) for n in names
        }
        if adapters.targets:
            return LoraProjections(self.context, maps, column, adapters, own)
        return Projections(self.context, list(maps.values()), column)

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        """The row projection's input, and a function that rebuilds it if it is not to be kept."""
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        norm = partial(self.norm, x)
        wide = self.columns(norm(), norm if self.rebuilds_inputs else None)
        y = self.context.tp.leave(self.row(*self.inner(wide, batch))[0])
        if self._row_bias in self.own:
            y = y + self.own[self._row_bias]
        return x + self.dropout(y, batch)
