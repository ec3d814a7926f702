"""A transport for two ranks that runs each group's transfers one after another, as NCCL does.

Like NCCL's on Ethernet, it writes to a TCP connection without asking the receiver first. Only the
transfers of a batch run at once. The ranks' control messages stay on gloo, as they do on GPUs.
"""

import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.world import World
from trainer.schedule.links import SlowLink

# Real hidden states are many times the size of NCCL's buffers, so a send lasts until the receiver
# has taken nearly all. A far link needs buffers for what is under way.
_NEAR_BUFFER_BYTES = 2**15
_LANES = 64  # that are connected ahead, since a connection takes a round trip
_PATIENCE_S = 120


class _Work:
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self, *_: object) -> bool:
        self._future.result(_PATIENCE_S)
        return True


class _Lane:
    """One group's connection, and the queue of its transfers."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._queue = ThreadPoolExecutor(1)
        self._sender = ThreadPoolExecutor(1)

    def start(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> _Work:
        return _Work(self._queue.submit(self._run, sends, receives))

    def _run(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        sent = [self._sender.submit(self._connection.sendall, _bytes(each)) for each in sends]
        for buffer in map(_bytes, receives):
            if self._connection.recv_into(buffer, flags=socket.MSG_WAITALL) < len(buffer):
                raise ConnectionError("The other rank has left.")
        for each in sent:
            each.result()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


def _connections(world: World, address: str, is_far: bool) -> list[socket.socket]:
    def opened() -> socket.socket:
        end = socket.socket()
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in () if is_far else (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, _NEAR_BUFFER_BYTES)
        return end

    with opened() as server:
        if world.rank == 0:
            server.bind((address, 0))
            server.listen(_LANES)
        port = world.broadcast(server.getsockname()[1])
        if world.rank == 0:
            return [server.accept()[0] for _ in range(_LANES)]
    ends = [opened() for _ in range(_LANES)]
    for end in ends:
        end.connect((address, port))
    return ends


class SerialTransport:
    """`address` is rank 0's."""

    def __init__(self, world: World, address: str, is_far: bool) -> None:
        self._control = world.control.group_name
        self._free = _connections(world, address, is_far)
        self._lanes: dict[str, _Lane] = {}

    def _lane(self, name: str) -> _Lane:
        """Both ranks use their groups for the first time in the same order."""
        if name not in self._lanes:
            self._lanes[name] = _Lane(self._free.pop())
        return self._lanes[name]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name, value in (
                (dist.ProcessGroup, "send", self._single(dist.ProcessGroup.send, is_send=True)),
                (dist.ProcessGroup, "recv", self._single(dist.ProcessGroup.recv, is_send=False)),
                (dist, "batch_isend_irecv", self._batch),
                (dist, "all_reduce", self._summing(dist.all_reduce)),
                (SlowLink, "receives_ahead", 0),  # which only gloo needs
            ):
                stack.enter_context(patch.object(owner, name, value))
            yield

    def _single(self, on_gloo: Callable[..., Any], is_send: bool) -> Callable[..., Any]:
        def transfer(group: dist.ProcessGroup, tensors: list[Tensor], *rest: int) -> Any:
            if group.group_name == self._control:
                return on_gloo(group, tensors, *rest)
            lane = self._lane(group.group_name)
            return lane.start(tensors, []) if is_send else lane.start([], tensors)

        return transfer

    def _batch(self, transfers: list[dist.P2POp]) -> list[_Work]:
        sends = [each.tensor for each in transfers if each.op is dist.isend]
        receives = [each.tensor for each in transfers if each.op is dist.irecv]
        return [self._lane(transfers[0].group.group_name).start(sends, receives)]

    def _summing(self, on_gloo: Callable[..., Any]) -> Callable[..., Any]:
        """The peers' sums of one value take one delay, where gloo's take several."""

        def all_reduce(tensor: Tensor, *args: Any, **options: Any) -> Any:
            if args or options or tensor.numel() > 1:
                return on_gloo(tensor, *args, **options)
            other = torch.empty_like(tensor)
            self._lane("sums").start([tensor], [other]).wait()
            tensor += other
            return None

        return all_reduce
