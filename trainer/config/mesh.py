"""The mesh's axes, and each rank's position along them."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainer.config.schema import MeshConfig

# From the outermost to the innermost in the numbering of ranks, so that tp stays inside a node.
AXES = ("pp", "dp", "tp")


class Coordinates(NamedTuple):
    stage: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    pp: int = 1
    tp: int = 1
    dp: int = 1
    sequence_parallel: bool = False

    @classmethod
    def of(cls, resolved: MeshConfig) -> "Mesh":
        assert resolved.pp and resolved.tp and resolved.dp, "the mesh is not resolved yet"
        sharded = resolved.tp > 1 and bool(resolved.sequence_parallel)
        return cls(resolved.pp, resolved.tp, resolved.dp, sharded)

    @cached_property
    def axes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @cached_property
    def size(self) -> int:
        return math.prod(self.axes.values())

    @cached_property
    def _strides(self) -> dict[str, int]:
        sizes = list(self.axes.values())
        return {axis: math.prod(sizes[n + 1 :]) for n, axis in enumerate(AXES)}

    def rank(self, stage: int, *positions: int) -> int:
        """The rank at these coordinates. Those that are left out are 0."""
        return sum(map(operator.mul, (stage, *positions), self._strides.values()))

    def position(self, rank: int, axis: str) -> int:
        return rank // self._strides[axis] % self.axes[axis]

    def place(self, rank: int) -> Coordinates:
        return Coordinates(*(self.position(rank, axis) for axis in AXES))

    def stage_ranks(self, stage: int) -> range:
        return range(self.rank(stage), self.rank(stage + 1))

    def groups(self, axis: str, size: int | None = None) -> list[list[int]]:
        """The ranks that differ along this axis alone, in runs of `size` where that is given."""
        size, stride = size or self.axes[axis], self._strides[axis]
        firsts = (rank for rank in range(self.size) if self.position(rank, axis) % size == 0)
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def overrides(self) -> tuple[str, ...]:
        return f"mesh.pp={self.pp}", f"mesh.tp={self.tp}", f"mesh.dp={self.dp}"
