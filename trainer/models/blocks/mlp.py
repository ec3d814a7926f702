"""The feed-forward half of a layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trainer.models.blocks.block import Footprint, Kernel, Microbatch, elementwise
from trainer.models.blocks.residual import Projection, ResidualBlock


def swiglu_passes(batch: Microbatch) -> tuple[int, int]:
    """How often its forward and its backward read or write a tensor of the result's size."""
    return (3, 5) if batch.compiled else (5, 11)


@dataclass(frozen=True)
class MlpBlock(ResidualBlock):
    module = "trainer.backends.native.mlp.Mlp"
    kind = "mlp"

    width: int
    bias: bool
    activation: Literal["swiglu", "gelu"]

    @property
    def projections(self) -> list[Projection]:
        names = ["gate_proj", "up_proj"] if self.activation == "swiglu" else ["up_proj"]
        hidden = self.stream.hidden
        columns = [Projection(name, hidden, self.width, True, 1, self.bias) for name in names]
        return [*columns, Projection("down_proj", self.width, hidden, False, 1, self.bias)]

    def against_tp(self, tp: int) -> str | None:
        return f"is more than model.mlp={self.width}" if tp > self.width else None

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from super().kernels(batch)
        inner = batch.tokens * self.width / batch.tp * batch.value_bytes
        passes = swiglu_passes(batch) if self.activation == "swiglu" else (2, 3)
        yield from elementwise(inner, *passes, selective=self.stream.fused)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        inner = batch.tokens * batch.value_bytes * math.ceil(self.width / batch.tp)
        wide = inner * (len(self.projections) - 1)
        rebuilt = selective and self.stream.fused
        stash, pending, workspace = self._around(batch, wide, inner, rebuilt)
        activated = inner * self.trains(column=False)
        stash += wide + activated * (not rebuilt) + self.stream.statistics_bytes(batch)
        return Footprint(stash, pending, workspace + activated * rebuilt)
