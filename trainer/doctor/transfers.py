"""Timing the traffic between ranks, with its content checked."""

import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.doctor.devices import synchronize

_SMALLEST_BYTES = 2**16
_LARGEST_BYTES = {"cuda": 2**28, "cpu": 2**24}
_LONG_ENOUGH_S = 0.04  # messages grow until they take this long, so a slow link gets small ones
_PINGS, _TRIALS = 20, 3
_MOST_PINGING_S = 1.0
_SCRAMBLE = 2_654_435_761  # any large odd number
_STOP, _PING = -1, 0


class Reading(NamedTuple):
    latency_us: float
    gb_per_s: float
    intact: bool


def pattern(size_bytes: int, device: torch.device) -> Tensor:
    """Make words that all differ. They are not random, as GPU models draw different numbers."""
    words = torch.arange(1, size_bytes // 4 + 1, device=device)
    return words.mul_(_SCRAMBLE).bitwise_and_(2**31 - 1).int()


class Link:
    """One end of a link. Each end takes its turn as the sender, which decides the sizes."""

    def __init__(self, peer: int, group: dist.ProcessGroup, wire: torch.device) -> None:
        self._peer, self._group, self._wire = peer, group, wire
        self._note = torch.zeros(1, dtype=torch.int64, device=wire)

    def measure(self) -> Reading:
        """The rate at which this end sends, and whether what it received was intact."""
        if dist.get_rank() < self._peer:
            return Reading(*self._send_all(), self._receive_all())
        intact = self._receive_all()
        return Reading(*self._send_all(), intact)

    def _send_all(self) -> tuple[float, float]:
        self._round_trip_s(_PING)  # NCCL connects on first use
        pings: list[float] = []
        while len(pings) < _PINGS and sum(pings) < _MOST_PINGING_S:
            pings.append(self._round_trip_s(_PING))
        latency_s, size = min(pings) / 2, _SMALLEST_BYTES
        while True:
            payload = pattern(size, self._wire)
            seconds = min(self._transfer_s(payload) for _ in range(_TRIALS))
            # The clock also saw the first byte's way there and the receipt's way back.
            seconds = max(seconds - 2 * latency_s, seconds / 2)
            if seconds > max(_LONG_ENOUGH_S, 2 * latency_s) or size >= self._largest_bytes:
                break
            size *= 4
        self._tell(_STOP)
        return latency_s * 1e6, size / seconds / 1e9

    @property
    def _largest_bytes(self) -> int:
        return _LARGEST_BYTES[self._wire.type]

    def _transfer_s(self, payload: Tensor) -> float:
        self._round_trip_s(payload.nbytes)  # the receiver answers once its buffer is ready
        began = time.perf_counter()
        dist.send(payload, self._peer, self._group)
        self._hear()
        return time.perf_counter() - began

    def _receive_all(self) -> bool:
        intact, wanted = True, torch.empty(0)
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


def measure_group(group: dist.ProcessGroup, wire: torch.device) -> Reading:
    """Time all-reduces. The rate is the bus bandwidth, which compares with that of one link."""
    members, place = dist.get_world_size(group), dist.get_rank(group)
    intact = True

    def best_s(size_bytes: int) -> float:
        nonlocal intact
        # Small whole numbers, whose sum is exact in any order.
        base = (pattern(size_bytes, wire) % 251).float()
        wanted, times = base * members + sum(range(members)), []
        for _ in range(_TRIALS + 1):
            values = base + place
            dist.all_reduce(torch.zeros(1, device=wire), group=group)  # start together
            synchronize(wire)
            began = time.perf_counter()
            dist.all_reduce(values, group=group)
            synchronize(wire)
            times.append(time.perf_counter() - began)
            intact &= torch.equal(values, wanted)
        # Every member must come to the same decision about the next size.
        slowest = torch.tensor(times, device=wire)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return float(slowest.min())

    latency_s, size = best_s(4), _SMALLEST_BYTES
    while (seconds := best_s(size)) < _LONG_ENOUGH_S + 2 * latency_s:
        if size >= _LARGEST_BYTES[wire.type]:
            break
        size *= 4
    moved_bytes = 2 * size * (members - 1) / members
    return Reading(latency_s * 1e6, moved_bytes / seconds / 1e9, intact)
