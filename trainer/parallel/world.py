"""This process among the job's ranks."""

import pickle
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from trainer.config.mesh import Mesh
from trainer.parallel import connecting
from trainer.parallel.star import Star

T = TypeVar("T")

# A receive's kernel spins until its sender is ready, and meanwhile takes this many of the GPU's
# multiprocessors from the products. NCCL's own choice is 16 or more.
_LINK_THREAD_BLOCKS = 4


class World:
    """Carries Python values between ranks, on the hosts so that no device queue is disturbed."""

    def __init__(self, device: torch.device, control: dist.ProcessGroup) -> None:
        self.device = device
        self.control = control
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.host = socket.gethostname()
        self.activity: tuple[float, object] = (time.monotonic(), "starting")
        self._groups: dict[tuple[tuple[int, ...], bool], dist.ProcessGroup] = {}
        self._connected: set[tuple[dist.ProcessGroup, connecting.Collective]] = set()
        self._star: Star | None = None  # while the ranks are far apart

    @property
    def on_nccl(self) -> bool:
        return bool(dist.get_backend() == "nccl")

    def group(self, ranks: Iterable[int], link: bool = False) -> dist.ProcessGroup:
        """The group of these ranks, which is made once in a job. Every rank must ask for it.

        A `link` carries the transfers between two stages, and nothing else.
        """
        if (key := (tuple(ranks), link)) not in self._groups:
            options = None
            if link and self.on_nccl:
                options = dist.ProcessGroupNCCL.Options()
                options.config.max_ctas = _LINK_THREAD_BLOCKS
            self._groups[key] = dist.new_group(list(key[0]), pg_options=options)
        return self._groups[key]

    @contextmanager
    def temporary_groups(self) -> Iterator[None]:
        """Destroy the groups that are made within this, since NCCL keeps memory for each."""
        kept = set(self._groups)
        yield
        for key in [key for key in self._groups if key not in kept]:
            group = self._groups.pop(key)
            self._connected = {pair for pair in self._connected if pair[0] is not group}
            dist.destroy_process_group(group)

    def along(self, mesh: Mesh, axis: str, size: int | None = None) -> dist.ProcessGroup:
        """This rank's group among `mesh.groups(axis, size)`. Every rank must ask for it."""
        groups = [(ranks, self.group(ranks)) for ranks in mesh.groups(axis, size)]
        return next(group for ranks, group in groups if self.rank in ranks)

    def connect(
        self, groups: Iterable[dist.ProcessGroup | None], kinds: Sequence[connecting.Collective]
    ) -> None:
        """Use each group once. On NCCL, run these collectives on it too, once in a job."""
        for group in groups:
            if group is None or group.size() == 1:
                continue
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            for collective in kinds if self.on_nccl else ():
                if (group, collective) not in self._connected:
                    self._connected.add((group, collective))
                    connecting.connect(collective, group, self.device)

    def expect_delays(self, is_far: bool) -> None:
        """Let values go straight to rank 0 and back, or again on gloo. Every rank calls this."""
        self._star = self._connected_star if is_far else None

    @cached_property
    def _connected_star(self) -> Star:
        return Star(self.rank, self.size, self.broadcast)

    def doing(self, what: object) -> None:
        """Tell the watchdog that this rank moves. `str(what)` reads well after "rank 3 is"."""
        self.activity = (time.monotonic(), what)

    def barrier(self) -> None:
        dist.barrier(self.control)

    def largest(self, value: int) -> int:
        if self._star:
            return self.broadcast(max(self.gather(value), default=value))
        box = torch.tensor([value])
        dist.all_reduce(box, dist.ReduceOp.MAX, self.control)
        return int(box)

    def totals(self, shares: Sequence[float]) -> list[float]:
        """The sum of each share over all ranks, with the same bits on each."""
        if self._star:
            return self.broadcast([sum(each) for each in zip(*self.gather(shares), strict=True)])
        sums = torch.tensor(shares, dtype=torch.float64)
        dist.all_reduce(sums, group=self.control)
        return sums.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of the rank `source`."""
        if self._star and source == 0:
            if self.rank:
                return cast(T, self._star.receive()[0])
            self._star.send(value)
            return value
        box = [value]
        dist.broadcast_object_list(box, source, self.control)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self._star and self.rank:
            self._star.send(value)
            return []
        if self._star:  # as on gloo, its own value is a copy too
            return [pickle.loads(pickle.dumps(value)), *self._star.receive()]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, 0, self.control)
        return values or []

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values
