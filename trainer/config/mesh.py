"""The mesh's axes, and each rank's position along them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainer.config.schema import MeshConfig

# From the outermost to the innermost in the numbering of ranks, so that tp stays inside a node.
AXES = ("pp", "dp", "cp", "tp")


class Coordinates(NamedTuple):
    stage: int
    dp: int
    cp: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """Beside its four axes, a mesh has three that regroup the ranks of a stage.

    `replicas` is dp and cp together: the ranks that hold the same dense weights. `ep` is a run of
    neighbouring ranks that share out a layer's experts, and `expert_replicas` the ranks that hold
    the same experts.
    """

    pp: int = 1
    tp: int = 1
    dp: int = 1
    sequence_parallel: bool = False
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, resolved: MeshConfig) -> "Mesh":
        assert resolved.pp and resolved.tp and resolved.dp, "the mesh is not resolved yet"
        sharded = resolved.tp > 1 and bool(resolved.sequence_parallel)
        cp = resolved.cp or 1
        ep = resolved.ep or 1
        return cls(resolved.pp, resolved.tp, resolved.dp, sharded, cp, ep)

    @cached_property
    def axes(self) -> dict[str, int]:
        """The number of ranks along each axis."""
        return {axis: getattr(self, axis) for axis in AXES} | {
            "replicas": self.dp * self.cp,
            "ep": self.ep,
            "expert_replicas": self.stage_size // self.ep,
        }

    @cached_property
    def strides(self) -> dict[str, int]:
        """How far apart the numbers of neighbours are along each axis."""
        sizes = [getattr(self, axis) for axis in AXES]
        strides = {axis: math.prod(sizes[n + 1 :]) for n, axis in enumerate(AXES)}
        return strides | {"replicas": self.tp, "ep": 1, "expert_replicas": self.ep}

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def size(self) -> int:
        return self.pp * self.stage_size

    def rank(self, stage: int, dp: int = 0, cp: int = 0, tp: int = 0) -> int:
        return ((stage * self.dp + dp) * self.cp + cp) * self.tp + tp

    def position(self, rank: int, axis: str) -> int:
        return rank // self.strides[axis] % self.axes[axis]

    def place(self, rank: int) -> Coordinates:
        return Coordinates(*(self.position(rank, axis) for axis in AXES))

    def stage_ranks(self, stage: int) -> range:
        return range(self.rank(stage), self.rank(stage + 1))

    def groups(self, axis: str, size: int | None = None) -> list[list[int]]:
        """The ranks that differ along this axis alone, in runs of `size` where that is given."""
        size = size or self.axes[axis]
        stride = self.strides[axis]
        firsts = (rank for rank in range(self.size) if self.position(rank, axis) % size == 0)
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def named(self) -> dict[str, int]:
        """The sizes as users are shown them, with cp and ep only where they are above 1."""
        further = {axis: self.axes[axis] for axis in ("cp", "ep") if self.axes[axis] > 1}
        return {"pp": self.pp, "tp": self.tp, "dp": self.dp} | further

    def overrides(self) -> tuple[str, ...]:
        return tuple(f"mesh.{axis}={size}" for axis, size in self.named().items())

    def __str__(self) -> str:
        return " x ".join(f"{axis}{size}" for axis, size in self.named().items())
