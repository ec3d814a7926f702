"""Sorts a rank's trainable parameters into the flat buffers that are summed and stepped whole."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.config.mesh import Mesh
from trainer.models.units import ModelSpec


@dataclass(eq=False)
class Bucket:
    axis: str  # along which its gradients are summed, and ZeRO-1 divides it
    decays: bool
    copied: bool  # whether tp peers or another stage also add to its gradients
    dtype: torch.dtype  # of its weights
    matrices: bool = False  # whether the optimizer's rule for matrices updates it
    params: list[Tensor] = field(default_factory=list)
    units: set[int] = field(default_factory=set)  # those that add to its gradients
    values: int = 0  # on the tp rank that has most, so that all ranks make the same buckets

    @property
    def kind(self) -> tuple[object, ...]:
        """What all of its parameters have in common."""
        return self.axis, self.decays, self.copied, self.dtype, self.matrices


def sort_into_buckets(
    model: ModelSpec,
    units: Iterable[int],
    weights: Mapping[str, Tensor],
    mesh: Mesh,
    size: int,
    matrices_apart: bool = False,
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
                dtype = weights[spec.name].dtype
                matrices = matrices_apart and spec.matrices is not None
                empty = Bucket(spec.replica_axis, spec.decays, copied, dtype, matrices)
                bucket = newest.get(empty.kind)
                if not bucket or (bucket.values >= size and unit not in bucket.units):
                    buckets.append(bucket := empty)
                newest[bucket.kind] = homes[spec.name] = bucket
                bucket.params.append(weights[spec.name])
                bucket.values += math.prod(spec.largest_shard(mesh.axes[spec.split_axis]))
            homes[spec.name].units.add(unit)
    return buckets
