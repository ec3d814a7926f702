"""What the units of a transformer have in common."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.residual import ResidualBlock
from trainer.models.units import UnitSpec
from trainer.nn.batch import Batch
from trainer.nn.linear import Linear, LoraProjections, Projections, Rebuild, projections
from trainer.nn.norm import FusedRmsNorm, rms_norm
from trainer.nn.unit import RankContext, Unit


class StreamUnit(Unit):
    """A unit that reads or writes the residual stream."""

    def norm(self, x: Tensor) -> Tensor:
        return self.branch(x)[0]

    def branch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normed stream, and the stream to which the unit is to add its result."""
        weight = self.own["norm.weight"]
        stream = self.block.stream
        if stream.norm == "layer":
            return F.layer_norm(x, weight.shape, weight, self.own["norm.bias"], stream.norm_eps), x
        if self.context.compiled:
            return FusedRmsNorm.apply(x, weight, stream.norm_eps)
        return rms_norm(x, weight, stream.norm_eps), x

    def dropout(self, x: Tensor, batch: Batch) -> Tensor:
        rate = self.block.stream.dropout
        tp = self.context.tp
        if not rate or batch.dropout_seed is None:
            return x
        hidden = self.block.stream.hidden
        mask = batch.own(batch.stream_mask(self.context.seq_len, hidden, rate, self.name))
        if tp.sequence_parallel or batch.whole:
            mask = tp.own_tokens(mask).clone()  # a view would stash the whole
        return x * mask / (1 - rate)


class ResidualUnit(StreamUnit):
    block: ResidualBlock

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        assert isinstance(spec.block, ResidualBlock)
        self._specs = {p.name: own for p, own in zip(spec.block.params, spec.params, strict=True)}
        for names in spec.block.joined_params if context.compiled else ():
            context.place_frozen([self._specs[name] for name in names])
        super().__init__(spec, context, selective)
        row = self.block.projections[-1].name
        self.row = self._projections([row], False)
        self.rebuilds_inputs = selective and self.block.stream.fused
        self._row_bias = f"{row}.bias"  # it is added once, after the sum over tp

    def _projections(self, names: list[str], column: bool, joins: bool = False) -> Projections:
        own = self.own
        adapters = self.block.adapters
        maps = {
            n: Linear(own[f"{n}.weight"], own.get(f"{n}.bias") if column else None) for n in names
        }
        return projections(self.context, maps, column, adapters, own, joins=joins)

    @cached_property
    def columns(self) -> Projections:
        """They are made at the first forward, when the store has placed their parameters."""
        names = [each.name for each in self.block.projections if each.column]
        return self._projections(names, True, self.context.compiled and self.block.can_join_columns)

    def inner(self, wide: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        """The row projection's input, and a function that rebuilds it if it is not to be kept."""
        raise NotImplementedError

    def _project(
        self, maps: Projections, x: Tensor, rebuild: Rebuild, batch: Batch
    ) -> Sequence[Tensor]:
        drops = self.block.adapters.dropout and batch.dropout_seed is not None
        if drops and isinstance(maps, LoraProjections):
            return maps.with_dropout(x, rebuild, partial(self._adapter_mask, batch))
        return maps(x, rebuild)

    def _adapter_mask(self, batch: Batch, first: str) -> Tensor:
        """This rank's part of the mask for a first matrix's input."""
        context = self.context
        spec = self._specs[first]
        rate = self.block.adapters.dropout
        whole = batch.stream_mask(context.seq_len, spec.shape[1], rate, spec.name)
        mask = batch.own(whole)
        if spec.split_dim is None:
            mask = context.tp.own_tokens(mask)
        else:
            mask = mask[context.held_shard(spec).index(spec.shape)]
        return mask.clone() if mask.numel() < whole.numel() else mask  # a view stashes the whole

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        rebuild = partial(self.norm, x) if self.rebuilds_inputs else None
        normed, x = self.branch(x)
        wide = self._project(self.columns, normed, rebuild, batch)
        del normed
        y = self.context.tp.leave(self._project(self.row, *self.inner(wide, batch), batch)[0])
        if self._row_bias in self.own:
            y = y + self.own[self._row_bias]
        return x + self.dropout(y, batch)
