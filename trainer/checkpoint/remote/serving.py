"""Lets a rank read its part of a checkpoint that only the first host has.

Ranks read while they build their stages, each at its own pace. So a thread of rank 0 answers them,
in a group of its own, and holds one shard of one parameter at a time.
"""

import threading
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.checkpoint.manifest import Checkpoint
from trainer.checkpoint.remote.sending import BLOCK_BYTES
from trainer.checkpoint.tensors import read_values
from trainer.errors import RunError
from trainer.models.parameters import ParamSpec, Shard
from trainer.parallel.world import World

_CALL = 1  # the tag of the message with which any rank may open a request
_LIFETIME = timedelta(days=3650)  # the thread waits for requests as long as the job runs


class _Server:
    def __init__(self, world: World) -> None:
        self._world = world
        self._group = dist.new_group(backend="gloo", timeout=_LIFETIME)
        self.offered: dict[Path, Checkpoint] = {}
        if world.rank == 0:
            threading.Thread(target=self._serve, name="checkpoint server", daemon=True).start()

    def fetch(self, folder: Path, param: ParamSpec, shard: Shard, value: str, run: slice) -> Tensor:
        dist.send(torch.zeros(1), 0, self._group, _CALL)
        bare = ParamSpec(param.name, param.shape)
        dist.send_object_list([(folder, bare, shard, value, run)], 0, self._group)
        answer = self._receive(0)
        if isinstance(answer, str):
            raise RunError(f"The first host cannot read {param.name} from {folder}: {answer}")
        values = torch.empty(answer, dtype=torch.float32)
        for block in _blocks(values):
            self._world.doing(f"receiving {param.name} from the first host")
            dist.recv(block, 0, self._group)
        return values

    def _serve(self) -> None:
        with suppress(RuntimeError):  # a rank has gone, which the supervisor reports
            while True:
                self._answer(dist.recv(torch.zeros(1), None, self._group, _CALL))

    def _answer(self, rank: int) -> None:
        folder, *wanted = self._receive(rank)
        try:
            values = read_values(self.offered[folder], *wanted)
        except Exception as error:  # the rank that asked raises it, or it would wait forever
            dist.send_object_list([str(error)], rank, self._group)
            return
        dist.send_object_list([len(values)], rank, self._group)
        for block in _blocks(values):
            dist.send(block, rank, self._group)

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self._group)
        return box[0]


def _blocks(values: Tensor) -> tuple[Tensor, ...]:
    return values.split(BLOCK_BYTES // values.itemsize) if len(values) else ()


_server = cache(_Server)


def served(world: World, stored: Checkpoint, is_visible: bool) -> Checkpoint:
    """Return the checkpoint as this rank can read it. Every rank calls this."""
    server = _server(world)
    server.offered[stored.folder] = stored
    world.barrier()  # no request may come before the offer
    return stored if is_visible else replace(stored, fetch=partial(server.fetch, stored.folder))
