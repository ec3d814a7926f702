"""Timing the link between two ranks, with its content checked."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SMALLEST_BYTES = 2**16
LARGEST_BYTES = {"cuda": 2**28, "cpu": 2**24}
LONG_ENOUGH_S = 0.04  # messages grow until they take this long, so a slow link gets small ones
_PINGS = 20
TRIALS = 3
_MOST_PINGING_S = 1.0
_SCRAMBLE = 2_654_435_761  # any large odd number
_AWAITED_BYTES = 2**23
_KEPT_WAITING_S = 0.5  # longer than it takes to time a product
_LEAST_BUSY = 1 / 16  # of a transfer's time; less is lost in the jitter of a far link
_STOP = -1
_PING = 0


class Reading(NamedTuple):
    latency_us: float
    gb_per_s: float
    intact: bool


def pattern(size_bytes: int, device: torch.device) -> Tensor:
    """Make words that all differ. They are not random, as GPU models draw different numbers."""
    words = torch.arange(1, size_bytes // 4 + 1, device=device)
    return words.mul_(_SCRAMBLE).bitwise_and_(2**31 - 1).int()


class LinkEnd:
    """One end of a link. Each end takes its turn as the sender, which decides the sizes."""

    def __init__(self, peer: int, group: dist.ProcessGroup, wire: torch.device) -> None:
        self._peer = peer
        self._group = group
        self._wire = wire
        self._note = torch.zeros(1, dtype=torch.int64, device=wire)

    def measure(self, size_bytes: int | None = None) -> Reading:
        """The rate at which this end sends, and whether what it received was intact.

        Without `size_bytes`, the messages grow until their time tells the rate.
        """
        if dist.get_rank() < self._peer:
            return Reading(*self._send_all(size_bytes), self._receive_all())
        intact = self._receive_all()
        return Reading(*self._send_all(size_bytes), intact)

    def product_slowdown(self, product_s: Callable[[], float]) -> float:
        """How many times longer this end's product takes while a receive waits for its sender."""
        alone_s = product_s()
        if dist.get_rank() < self._peer:
            beside_s = self._beside_a_receive(product_s)
            self._keep_waiting()
        else:
            self._keep_waiting()
            beside_s = self._beside_a_receive(product_s)
        return beside_s / alone_s

    def _beside_a_receive(self, product_s: Callable[[], float]) -> float:
        # NCCL gives a large message all the thread blocks that the group allows.
        buffer = torch.empty(_AWAITED_BYTES, dtype=torch.uint8, device=self._wire)
        self._tell(_PING)
        work = dist.irecv(buffer, self._peer, self._group)
        assert work is not None
        seconds = product_s()
        work.wait()
        return seconds

    def _keep_waiting(self) -> None:
        payload = torch.empty(_AWAITED_BYTES, dtype=torch.uint8, device=self._wire)
        self._hear()
        time.sleep(_KEPT_WAITING_S)
        dist.send(payload, self._peer, self._group)

    def _send_all(self, size_bytes: int | None) -> tuple[float, float]:
        self._round_trip_s(_PING)  # NCCL connects on first use
        pings: list[float] = []
        while len(pings) < _PINGS and sum(pings) < _MOST_PINGING_S:
            pings.append(self._round_trip_s(_PING))
        latency_s = min(pings) / 2
        size = size_bytes or SMALLEST_BYTES
        largest = size_bytes or LARGEST_BYTES[self._wire.type]
        while True:
            payload = pattern(size, self._wire)
            seconds = min(self._transfer_s(payload) for _ in range(TRIALS))
            # The clock also saw the first byte's way there and the receipt's way back.
            seconds = max(seconds - 2 * latency_s, _LEAST_BUSY * seconds)
            if seconds > max(LONG_ENOUGH_S, 2 * latency_s) or size >= largest:
                break
            size *= 4
        self._tell(_STOP)
        return latency_s * 1e6, size / seconds / 1e9

    def _transfer_s(self, payload: Tensor) -> float:
        self._round_trip_s(payload.nbytes)  # the receiver answers once its buffer is ready
        began = time.perf_counter()
        dist.send(payload, self._peer, self._group)
        self._hear()
        return time.perf_counter() - began

    def _receive_all(self) -> bool:
        intact = True
        wanted = torch.empty(0)
        while (size := self._hear()) != _STOP:
            if size == _PING:
                self._tell(_PING)
                continue
            if wanted.nbytes != size:
                wanted = pattern(size, self._wire)
            buffer = torch.zeros_like(wanted)
            self._tell(_PING)
            dist.recv(buffer, self._peer, self._group)
            self._tell(_PING)
            intact &= torch.equal(buffer, wanted)
        return intact

    def _round_trip_s(self, value: int) -> float:
        began = time.perf_counter()
        self._tell(value)
        self._hear()
        return time.perf_counter() - began

    def _tell(self, value: int) -> None:
        dist.send(self._note.fill_(value), self._peer, self._group)

    def _hear(self) -> int:
        """On NCCL, reading the value is what makes the host wait for the transfer."""
        dist.recv(self._note, self._peer, self._group)
        return int(self._note)
