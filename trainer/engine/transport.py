"""Transfers between neighbouring stages, in a way that NCCL also accepts."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.nn.batch import Batch
from trainer.parallel.world import World
from trainer.planning.plan import Layout


class Transport(Protocol):
    """Each call starts a transfer, and returns the function that waits for it."""

    def send(self, tensor: Tensor, stage: int) -> Callable[[], object]: ...

    def receive(self, stage: int, batch: Batch) -> Callable[[], Tensor]: ...


class Links:
    """One two-rank group per pair of neighbours. No tags: transfers match by their order.

    `shape` gives that of a microbatch's hidden state, which both ends know from the data.
    """

    def __init__(
        self,
        layout: Layout,
        world: World,
        shape: Callable[[Batch], tuple[int, ...]],
        dtype: torch.dtype,
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._device = world.device
        # gloo, which ranks that share a GPU use, sends host memory only.
        self._wire = world.device if world.on_nccl else torch.device("cpu")
        self._peers: dict[int, tuple[int, dist.ProcessGroup]] = {}
        mesh = layout.mesh
        placement = layout.schedule.placement
        edges = zip(placement, placement[1:], strict=False)
        for low, high in sorted({(min(edge), max(edge)) for edge in edges if edge[0] != edge[1]}):
            for pair in zip(mesh.stage_ranks(low), mesh.stage_ranks(high), strict=True):
                group = world.group(pair, link=True)
                if world.rank in pair:
                    stage, peer = (high, pair[1]) if world.rank == pair[0] else (low, pair[0])
                    self._peers[stage] = peer, group
        for peer, group in self._peers.values():  # NCCL connects on first use, and blocks to do so
            greeting = torch.zeros(1, device=self._wire)
            for talk in (dist.send, dist.recv) if world.rank < peer else (dist.recv, dist.send):
                talk(greeting, peer, group)

    def send(self, tensor: Tensor, stage: int) -> Callable[[], object]:
        tensor = tensor.to(self._wire).contiguous()
        work = dist.isend(tensor, *self._peers[stage])
        assert work is not None
        return lambda: (work.wait(), tensor)  # the tensor lives until it has been waited on

    def receive(self, stage: int, batch: Batch) -> Callable[[], Tensor]:
        buffer = torch.empty(self._shape(batch), dtype=self._dtype, device=self._wire)
        work = dist.irecv(buffer, *self._peers[stage])
        assert work is not None

        def arrive() -> Tensor:
            work.wait()
            return buffer.to(self._device)

        return arrive
