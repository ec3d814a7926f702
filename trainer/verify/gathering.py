"""Brings the mesh's weights and gradients to rank 0 as whole tensors, one fragment at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.models.parameters import Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import Fragment
from trainer.parallel.world import World


class _Place(NamedTuple):
    """Where a fragment's values belong."""

    name: str
    shard: Shard
    offset: int  # into the flattened shard
    length: int


def whole_weights(model: ModelSpec, world: World, parts: list[Fragment]) -> dict[str, Tensor]:
    return _whole(model, world, parts, [part.values["weight"] for part in parts])


def whole_gradients(model: ModelSpec, world: World, parts: list[Fragment]) -> dict[str, Tensor]:
    return _whole(model, world, parts, [part.gradient for part in parts])


def _whole(
    model: ModelSpec, world: World, parts: list[Fragment], values: Sequence[Tensor]
) -> dict[str, Tensor]:
    """A value that no rank holds is NaN, and so is one whose copies differ in any bit.

    The other ranks get nothing.
    """
    trained = [param for param in model.params.values() if param.trainable and not world.rank]
    wholes = {param.name: torch.full(param.shape, math.nan) for param in trained}
    for is_primary in (True, False):
        own = [pair for pair in zip(parts, values, strict=True) if pair[0].primary == is_primary]
        places = [_Place(part.param.name, part.shard, part.offset, len(run)) for part, run in own]
        for place, run in _arrivals(world, places, [run for _, run in own]):
            _put(wholes[place.name], place, run, is_primary)
    return wholes


def _arrivals(
    world: World, places: list[_Place], runs: list[Tensor]
) -> Iterator[tuple[_Place, Tensor]]:
    """Yield all ranks' runs on rank 0. The other ranks send theirs."""
    by_rank = world.gather(places)
    for place, run in zip(places, runs, strict=True):
        if world.rank:
            dist.send(run.cpu(), 0, world.control)
        else:
            yield place, run.cpu()
    for rank, theirs in enumerate(by_rank[1:], 1):
        for place in theirs:
            run = torch.empty(place.length)
            dist.recv(run, rank, world.control)
            yield place, run


def _put(whole: Tensor, place: _Place, values: Tensor, is_primary: bool) -> None:
    shard = whole[place.shard.index(whole.shape)]
    flat = shard.flatten()
    run = flat[place.offset : place.offset + place.length]
    if is_primary:
        run.copy_(values)
    else:
        run.masked_fill_(run != values, math.nan)
    if not shard.is_contiguous():  # so `flat` may be a copy
        shard.copy_(flat.view_as(shard).clone())
