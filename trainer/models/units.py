"""The torch-free description of a model, which planning reads and the engine builds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from trainer.models.architecture import Architecture

UnitKind = Literal["embedding", "attention", "mlp", "layer", "head"]
Recompute = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class Shard:
    """Indices `start` to `stop` of a parameter along `dim`, and all of it along the others."""

    dim: int
    start: int
    stop: int

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.stop - self.start if d == self.dim else n for d, n in enumerate(whole))

    def index(self, whole: Sequence[int]) -> tuple[slice, ...]:
        own = slice(self.start, self.stop)
        return tuple(own if d == self.dim else slice(None) for d in range(len(whole)))


@dataclass(frozen=True)
class ParamSpec:
    """A parameter under its global name. Units that list the same name share it: it is tied."""

    name: str
    shape: tuple[int, ...]
    init: Literal["normal", "ones", "zeros", "uniform", "own"] = "normal"
    split_dim: int | None = None  # the dimension that tp divides
    split_step: int = 1  # indices that must stay together, such as one head's
    sees_all_features: bool = False  # replicated, and applied to the residual stream
    trainable: bool = True

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def copies(self, tp: int) -> int:
        """How many of the tp ranks hold each value."""
        if self.split_dim is None:
            return tp
        return max(1, tp // (self.shape[self.split_dim] // self.split_step))

    def shard(self, tp: int = 1, tp_rank: int = 0) -> Shard:
        if self.split_dim is None:
            return Shard(0, 0, self.shape[0] if self.shape else 1)
        steps, copies = self.shape[self.split_dim] // self.split_step, self.copies(tp)
        parts, part = tp // copies, tp_rank // copies
        start, stop = part * steps // parts, (part + 1) * steps // parts
        return Shard(self.split_dim, start * self.split_step, stop * self.split_step)

    def local_numel(self, tp: int) -> int:
        """The size of the largest shard."""
        return math.prod(self.shard(tp, tp - 1).shape(self.shape))


@dataclass(frozen=True)
class UnitSpec:
    name: str
    kind: UnitKind
    factory: str  # dotted path of a subclass of models.unit.Unit
    params: tuple[ParamSpec, ...]
    twin: str  # units with the same twin cost the same, so one is measured for all
    forward_flops: float = 0.0  # per token, over all tp ranks
    kept_values: float = 0.0  # per token; only for units that specs.footprint has no formula for
    emulated_s: tuple[float, float, float] | None = None  # F, I and W of one microbatch


@dataclass(frozen=True)
class ModelSpec:
    """The embedding, the layers' units in order, and the head."""

    kind: str  # as model.kind
    units: tuple[UnitSpec, ...]
    hidden: int
    vocab: int | None  # None where the model does not say
    architecture: Architecture | None = None  # None for custom and emulated models

    @property
    def units_per_layer(self) -> int:
        return 2 if self.architecture else 1

    @property
    def layers(self) -> int:
        return (len(self.units) - 2) // self.units_per_layer

    @cached_property
    def params(self) -> dict[str, ParamSpec]:
        return {param.name: param for unit in self.units for param in unit.params}

    def cut(self, bound: int) -> float:
        """The cut, in layers, that lies before unit `bound`."""
        layers, half = divmod(bound - 1, self.units_per_layer)
        return layers + 0.5 if half else layers

    def bound(self, cut: float) -> int:
        return round(cut * self.units_per_layer) + 1

    def segments(self, chunk: range, recompute: Sequence[Recompute]) -> Iterator[range]:
        """A chunk's units as they are stashed: a layer recomputed whole keeps only one input."""
        start = chunk.start
        while start < chunk.stop:
            whole_layer = (
                self.units[start].kind == "attention"
                and start + 1 < chunk.stop
                and recompute[start] == recompute[start + 1] == "full"
            )
            stop = start + (2 if whole_layer else 1)
            yield range(start, stop)
            start = stop
