"""Sorts a rank's trainable parameters into the flat buffers that are summed and stepped whole."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from trainer.config.mesh import Mesh
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

_ALIGNMENT = 2  # DeepSpeed pads a bucket until each rank's part has a multiple of so many values


@dataclass(eq=False)
class Bucket:
    axis: str  # along which its gradients are summed, and ZeRO-1 divides it
    decays: bool
    copied: bool  # whether tp peers or another stage also add to its gradients
    dtype: torch.dtype  # of its weights
    matrices: bool = False  # whether the optimizer's rule for matrices updates it
    specs: list[ParamSpec] = field(default_factory=list)
    params: list[torch.Tensor] = field(default_factory=list)  # on the rank that holds it
    units: set[int] = field(default_factory=set)  # those that add to its gradients
    values: int = 0  # on the tp rank that has most, so that all ranks make the same buckets

    @property
    def kind(self) -> tuple[object, ...]:
        """What all of its parameters have in common."""
        return self.axis, self.decays, self.copied, self.dtype, self.matrices

    def updated_by(
        self, mesh: Mesh, rank: int, zero: int
    ) -> Iterator[tuple[ParamSpec, Shard, range]]:
        """The run of each parameter's flattened shard that any rank of the stage updates."""
        shards = [spec.shard_of(mesh, rank) for spec in self.specs]
        sizes = [math.prod(s.shape(p.shape)) for p, s in zip(self.specs, shards, strict=True)]
        parts = mesh.axes[self.axis] if zero else 1
        length = _ALIGNMENT * -(-sum(sizes) // (_ALIGNMENT * parts))
        start = length * (mesh.position(rank, self.axis) % parts)
        for spec, shard, size in zip(self.specs, shards, sizes, strict=True):
            if run := range(max(start, 0), min(start + length, size)):
                yield spec, shard, run
            start -= size


def sort_into_buckets(
    model: ModelSpec,
    units: Iterable[int],
    dtype_of: Callable[[ParamSpec], torch.dtype],
    mesh: Mesh,
    size: int,
    matrices_apart: bool,
) -> list[Bucket]:
    """A bucket holds whole units, in order, and takes no further unit once it has `size` values."""
    users = Counter(param.name for unit in model.units for param in unit.params)
    buckets: list[Bucket] = []
    newest: dict[tuple[object, ...], Bucket] = {}
    homes: dict[str, Bucket] = {}
    for unit in units:
        for spec in (spec for spec in model.units[unit].params if spec.trainable):
            if spec.name not in homes:
                copied = spec.tp_copies(mesh) > 1 or users[spec.name] > 1
                matrices = matrices_apart and spec.matrices is not None
                empty = Bucket(spec.replica_axis, spec.decays, copied, dtype_of(spec), matrices)
                bucket = newest.get(empty.kind)
                if not bucket or (bucket.values >= size and unit not in bucket.units):
                    buckets.append(bucket := empty)
                newest[bucket.kind] = homes[spec.name] = bucket
                bucket.specs.append(spec)
                bucket.values += math.prod(spec.largest_shard(mesh.axes[spec.split_axis]))
            homes[spec.name].units.add(unit)
    return buckets
