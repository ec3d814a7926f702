"""Transfers between neighbouring stages, in a way that NCCL also accepts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.nn.batch import Batch
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.schedule.links import by_hop


class Transport(Protocol):
    """Each call starts a transfer, and returns the function that waits for it."""

    def send(self, tensor: Tensor, stage: int) -> Callable[[], object]: ...

    def receive(self, stage: int, batch: Batch) -> Callable[[], Tensor]: ...


class _Channel(NamedTuple):
    """One direction of a link, at one of its ends."""

    peer: int
    group: dist.ProcessGroup


class Links:
    """One two-rank group per pair of neighbours. No tags: transfers match by their order.

    NCCL runs a group's transfers one after another, so a slow link has a group for each direction.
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
        self._outgoing: dict[int, _Channel] = {}  # by the stage at the other end
        self._incoming: dict[int, _Channel] = {}
        mesh = layout.mesh
        placement = layout.schedule.placement
        slow = by_hop(layout.slow_links)
        edges = zip(placement, placement[1:], strict=False)
        for low, high in sorted({(min(edge), max(edge)) for edge in edges if edge[0] != edge[1]}):
            link = slow.get((low, high))
            for pair in zip(mesh.stage_ranks(low), mesh.stage_ranks(high), strict=True):
                upward = world.group(pair, link=True)
                downward = world.group(pair[::-1], link=True) if link else upward
                if world.rank == pair[0]:
                    self._outgoing[high] = _Channel(pair[1], upward)
                    self._incoming[high] = _Channel(pair[1], downward)
                elif world.rank == pair[1]:
                    self._outgoing[low] = _Channel(pair[0], downward)
                    self._incoming[low] = _Channel(pair[0], upward)
        for stage, outgoing in self._outgoing.items():
            self._greet(world.rank, outgoing, self._incoming[stage])

    def _greet(self, rank: int, outgoing: _Channel, incoming: _Channel) -> None:
        """NCCL connects on first use, and blocks to do so."""
        greeting = torch.zeros(1, device=self._wire)
        turns = [(dist.send, outgoing.group), (dist.recv, incoming.group)]
        for talk, group in turns if rank < outgoing.peer else reversed(turns):
            talk(greeting, outgoing.peer, group)

    def send(self, tensor: Tensor, stage: int) -> Callable[[], object]:
        peer, group = self._outgoing[stage]
        tensor = tensor.to(self._wire).contiguous()
        work = dist.isend(tensor, peer, group)
        assert work is not None
        return lambda: (work.wait(), tensor)  # the tensor lives until it has been waited on

    def receive(self, stage: int, batch: Batch) -> Callable[[], Tensor]:
        peer, group = self._incoming[stage]
        buffer = torch.empty(self._shape(batch), dtype=self._dtype, device=self._wire)
        work = dist.irecv(buffer, peer, group)
        assert work is not None

        def arrive() -> Tensor:
            work.wait()
            return buffer.to(self._device)

        return arrive
