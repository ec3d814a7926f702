"""Timing the collectives of a group of ranks, with their content checked."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.doctor.devices import synchronize
from trainer.parallel.link_timing import (
    LARGEST_BYTES,
    LONG_ENOUGH_S,
    SMALLEST_BYTES,
    TRIALS,
    Reading,
    pattern,
)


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
        for _ in range(TRIALS + 1):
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
    size = SMALLEST_BYTES
    while (seconds := best_s(size)) < LONG_ENOUGH_S + 2 * latency_s:
        if size >= LARGEST_BYTES[wire.type]:
            break
        size *= 4
    return Reading(latency_s * 1e6, moved_share * size / seconds / 1e9, intact)
