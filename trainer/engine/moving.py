"""Carries the ranks' state from one engine to another that has other cuts on the same mesh.

The state is parked off the device, so that a rank never holds both engines at once.
"""

import gc
import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engine.engine import Engine
from trainer.engine.memory import release_freed_memory
from trainer.errors import RunError
from trainer.models.parameters import Shard
from trainer.models.units import ModelSpec
from trainer.parallel.world import World

_MESSAGE_BYTES = 2**26  # a message for a device passes through a host buffer of this size


class _Key(NamedTuple):
    param: str
    shard: Shard
    value: str  # the weight, one of the optimizer's tensors, or a part of a 4-bit weight


class _Range(NamedTuple):
    """A run of the bytes of one flattened tensor."""

    key: _Key
    start: int
    stop: int


def _held(engine: Engine, model: ModelSpec) -> Iterator[tuple[_Range, Tensor]]:
    """Yield live views of all the bytes that a rank cannot work out from others."""
    flats = [
        (_Key(fragment.param.name, fragment.shard, value), fragment.offset, flat)
        for fragment in engine.store.fragments()
        for value, flat in fragment.values.items()
    ]
    for name, parts in engine.store.frozen().items():
        shard = model.params[name].shard_of(engine.layout.mesh, engine.world.rank)
        flats += [(_Key(name, shard, value), 0, flat) for value, flat in parts.items()]
    for key, offset, flat in flats:
        if size := flat.nbytes:
            start = offset * flat.element_size()
            yield _Range(key, start, start + size), flat.detach().view(torch.uint8)


def state_bytes(engine: Engine, model: ModelSpec) -> int:
    """Return the size of this rank's state when it is parked."""
    return sum(len(live) for _, live in _held(engine, model))


def release_engine() -> None:
    """Free an engine that nothing refers to any more. Its parts refer to each other."""
    for _ in range(3):  # what a tensor holds in C++ becomes garbage only once the tensor is gone
        gc.collect()
    release_freed_memory()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class Parked:
    """A copy of one rank's state, in host memory or else in a temporary file.

    Raises OSError if the file cannot be written. The engine is then as it was.
    """

    def __init__(self, engine: Engine, model: ModelSpec, in_memory: bool) -> None:
        self._model = model
        self._updates = engine.store.updates
        held = dict(_held(engine, model))
        sizes = [len(live) for live in held.values()]
        copies = _buffer(sum(sizes), in_memory).split(sizes)
        self._copies: dict[_Range, Tensor] = {}
        for (run, live), copy in zip(held.items(), copies, strict=False):
            engine.world.doing(f"parking {run.key.param} for a re-cut")
            self._copies[run] = copy.copy_(live)

    def restore(self, engine: Engine) -> None:
        """Fill an engine that was built without weights. Every rank calls this."""
        world = engine.world
        wanted = dict(_held(engine, self._model))
        world.doing("waiting for the other ranks to build their new stages")
        holders: dict[_Key, list[tuple[int, _Range]]] = defaultdict(list)
        parked = world.all_gather(list(self._copies))
        for rank in _nearest_first(world, engine.layout.mesh.stage_size):
            for run in parked[rank]:
                holders[run.key].append((rank, run))
        # Each piece has the rank that holds it, the run that it is part of there, and itself.
        pieces = {run: list(_pieces(run, holders[run.key])) for run in wanted}
        orders = [piece for own in pieces.values() for piece in own if piece[0] != world.rank]
        # All sends start first and need no memory, so no order of receiving can deadlock.
        sends = [
            dist.isend(_part(self._copies[whole], whole, piece), rank, world.control)
            for rank, asked in enumerate(world.all_gather(orders))
            for holder, whole, piece in asked
            if holder == world.rank
        ]
        for run, live in wanted.items():
            world.doing(f"moving {run.key.param}")
            for holder, whole, piece in pieces[run]:
                target = _part(live, run, piece)
                if holder == world.rank:
                    target.copy_(_part(self._copies[whole], whole, piece))
                else:
                    _receive(target, holder, world)
        for send in filter(None, sends):
            send.wait()
        self._copies.clear()
        engine.store.updates = self._updates
        engine.store.refresh_weights()


def _buffer(size: int, in_memory: bool) -> Tensor:
    if in_memory or not size:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would end the rank by SIGBUS
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def _nearest_first(world: World, stage_size: int) -> list[int]:
    """Put this rank first and its own pipeline next, so that the replicas share the sending."""
    distances = [abs(rank - world.rank) for rank in range(world.size)]
    return sorted(range(world.size), key=lambda r: (distances[r] % stage_size, distances[r]))


def _pieces(
    run: _Range, holders: Sequence[tuple[int, _Range]]
) -> Iterator[tuple[int, _Range, _Range]]:
    start = run.start
    while start < run.stop:
        holder = next((each for each in holders if each[1].start <= start < each[1].stop), None)
        if holder is None:
            raise RunError(f"No rank holds all of {run.key.param} after a re-cut. This is a bug.")
        stop = min(run.stop, holder[1].stop, start + _MESSAGE_BYTES)
        yield *holder, _Range(run.key, start, stop)
        start = stop


def _part(values: Tensor, whole: _Range, piece: _Range) -> Tensor:
    return values[piece.start - whole.start : piece.stop - whole.start]


def _receive(target: Tensor, holder: int, world: World) -> None:
    on_host = torch.empty_like(target, device="cpu") if target.is_cuda else target
    dist.recv(on_host, holder, world.control)
    if on_host is not target:
        target.copy_(on_host)
