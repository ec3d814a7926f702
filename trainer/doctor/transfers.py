"""Timing the traffic between ranks, with its content checked."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.doctor.devices import synchronize

_SMALLEST_BYTES = 2**16
_LARGEST_BYTES = {"cuda": 2**28, "cpu": 2**24}
_LONG_ENOUGH_S = 0.04  # messages grow until they take this long, so a slow link gets small ones
_PINGS = 20
_TRIALS = 3
_MOST_PINGING_S = 1.0
_SCRAMBLE = 2_654_435_761  # any large odd number
_AWAITED_BYTES = 2**23
_KEPT_WAITING_S = 0.5  # longer than it takes to time a product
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


class Link:
    """One end of a link. Each end takes its turn as the sender, which decides the sizes."""

    def __init__(self, peer: int, group: dist.ProcessGroup, wire: torch.device) -> None:
        self._peer = peer
        self._group = group
        self._wire = wire
        self._note = torch.zeros(1, dtype=torch.int64, device=wire)

    def measure(self) -> Reading:
        """The rate at which this end sends, and whether what it received was intact."""
        if dist.get_rank() < self._peer:
            return Reading(*self._send_all(), self._receive_all())
        intact = self._receive_all()
        return Reading(*self._send_all(), intact)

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

    def _send_all(self) -> tuple[float, float]:
        self._round_trip_s(_PING)  # NCCL connects on first use
        pings: list[float] = []
        while len(pings) < _PINGS and sum(pings) < _MOST_PINGING_S:
            pings.append(self._round_trip_s(_PING))
        latency_s = min(pings) / 2
        size = _SMALLEST_BYTES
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


def measure_group(group: dist.ProcessGroup, wire: torch.device) -> Reading:
    """Time all-reduces. The rate is the bus bandwidth, which compares with that of one link."""
    members = group.size()

    def prepare(size_bytes: int) -> _Trial:
        # Small whole numbers, whose sum is exact in any order.
        base = (pattern(size_bytes, wire) % 251).float()
        values = base + group.rank()
        wanted = base * members + sum(range(members))
        return _Trial(lambda: dist.all_reduce(values, group=group), values, wanted)

    return _measure_collective(prepare, 2 * (members - 1) / members, group, wire)


def measure_exchange(group: dist.ProcessGroup, wire: torch.device) -> Reading:
    """Time all-to-alls. The rate is that at which a rank sends to all the others together."""
    members = group.size()

    def prepare(size_bytes: int) -> _Trial:
        words = pattern(max(4, size_bytes // members), wire)
        ranks = torch.arange(members, dtype=torch.int32, device=wire)[:, None]
        # Each word also tells its sender and its receiver.
        sent = words ^ (group.rank() * members + ranks)
        wanted = words ^ (ranks * members + group.rank())
        arrived = torch.zeros_like(sent)
        return _Trial(lambda: dist.all_to_all_single(arrived, sent, group=group), arrived, wanted)

    return _measure_collective(prepare, (members - 1) / members, group, wire)


class _Trial(NamedTuple):
    run: Callable[[], object]
    result: Tensor
    wanted: Tensor


def _measure_collective(
    prepare: Callable[[int], _Trial],
    moved_share: float,
    group: dist.ProcessGroup,
    wire: torch.device,
) -> Reading:
    """`moved_share` is what a rank sends, as a share of the size that is prepared."""
    intact = True

    def best_s(size_bytes: int) -> float:
        nonlocal intact
        times = []
        for _ in range(_TRIALS + 1):
            trial = prepare(size_bytes)
            dist.all_reduce(torch.zeros(1, device=wire), group=group)  # start together
            synchronize(wire)
            began = time.perf_counter()
            trial.run()
            synchronize(wire)
            times.append(time.perf_counter() - began)
            intact &= torch.equal(trial.result, trial.wanted)
        # Every member must come to the same decision about the next size.
        slowest = torch.tensor(times, device=wire)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return float(slowest.min())

    latency_s = best_s(4)
    size = _SMALLEST_BYTES
    while (seconds := best_s(size)) < _LONG_ENOUGH_S + 2 * latency_s:
        if size >= _LARGEST_BYTES[wire.type]:
            break
        size *= 4
    return Reading(latency_s * 1e6, moved_share * size / seconds / 1e9, intact)
