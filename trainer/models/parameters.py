"""A parameter's global name and shape, and how a mesh divides it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trainer.config.mesh import Mesh

NF4_BLOCK = 64  # values that share one fp32 scale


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
class Matrices:
    """How a parameter's last two dimensions hold the weights of a layer's linear maps.

    Fused maps take turns along `dim`, each with its number of indices in `sizes`, until the
    dimension is full. So (q, k, v) describes three blocks, and (1, 1) two interleaved maps.
    """

    sizes: tuple[int, ...] = ()  # empty for a single map
    dim: int = -2


@dataclass(frozen=True)
class ParamSpec:
    """Units that list a parameter of the same name share it, which ties their weights."""

    name: str
    shape: tuple[int, ...]
    init: Literal["normal", "ones", "zeros", "uniform", "own"] = "normal"
    split_dim: int | None = None  # the dimension that `split_axis` divides
    split_step: int = 1  # indices that must stay together, such as one head's
    sees_all_features: bool = False  # replicated, and applied to the residual stream
    trainable: bool = True
    split_axis: str = "tp"
    dtype: str | None = None  # set where it does not follow train.precision
    quantized: bool = False  # whether it is frozen and held in 4 bits
    elementwise: bool = False  # whether it is no map or table, although it may look like a matrix
    matrices: Matrices | None = None  # None for tables, routers, adapters and all that is no map

    @property
    def decays(self) -> bool:
        """Weight decay applies to the weights of linear maps, experts and embeddings."""
        return not self.elementwise and len(self.shape) - self.is_expert > 1

    @property
    def stays_fp32(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_expert(self) -> bool:
        return self.split_axis == "ep"

    @property
    def replica_axis(self) -> str:
        """The axis over which the gradient is summed, and ZeRO-1 divides the optimizer's state."""
        return "expert_replicas" if self.is_expert else "replicas"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def map_shapes(self) -> list[tuple[int, int]]:
        """The rows and columns of each map that it holds, or that one of its experts holds."""
        if not self.matrices:
            return []
        rows, columns = self.shape[-2:]
        sizes = self.matrices.sizes or (1,)
        if self.matrices.dim == -2:
            return [(rows * size // sum(sizes), columns) for size in sizes]
        return [(rows, columns * size // sum(sizes)) for size in sizes]

    def copies(self, ranks: int) -> int:
        """How many neighbours hold each value, of so many ranks along the split axis."""
        if self.split_dim is None:
            return ranks
        return max(1, ranks // (self.shape[self.split_dim] // self.split_step))

    def tp_copies(self, mesh: Mesh) -> int:
        """How many tp neighbours also sum this parameter's gradient."""
        return 1 if self.is_expert else self.copies(mesh.tp)

    def shard(self, ranks: int = 1, position: int = 0) -> Shard:
        """The part of the rank at this position, among so many along the split axis."""
        if self.split_dim is None:
            return Shard(0, 0, self.shape[0] if self.shape else 1)
        steps = self.shape[self.split_dim] // self.split_step
        copies = self.copies(ranks)
        parts = ranks // copies
        part = position // copies
        start = part * steps // parts
        stop = (part + 1) * steps // parts
        return Shard(self.split_dim, start * self.split_step, stop * self.split_step)

    def shard_of(self, mesh: Mesh, rank: int) -> Shard:
        return self.shard(mesh.axes[self.split_axis], mesh.position(rank, self.split_axis))

    def largest_shard(self, ranks: int) -> tuple[int, ...]:
        return self.shard(ranks, ranks - 1).shape(self.shape)

    def cuts_between_blocks(self, ranks: int) -> bool:
        """Whether every shard is made of whole blocks of 4-bit values, which run along the rows.

        If not, each rank holds all of the quantized values, so that they suit every mesh.
        """
        inner = math.prod(self.shape[(self.split_dim or 0) + 1 :])
        edges = {self.shard(ranks, position).stop for position in range(ranks)}
        return len(edges) == 1 or not any(edge * inner % NF4_BLOCK for edge in edges)

    def held_bytes(self, ranks: int, value_bytes: int) -> float:
        """The most that one of so many ranks along the split axis holds of the weight."""
        values = math.prod(self.largest_shard(ranks))
        if not self.quantized:
            return values * (4 if self.stays_fp32 else value_bytes)
        return (values if self.cuts_between_blocks(ranks) else self.numel) * (0.5 + 4 / NF4_BLOCK)
