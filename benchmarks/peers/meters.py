"""A contender's step time and peak memory. Every rank gets the same figures."""

import gc
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import _EventType

from benchmarks.peers.job import Contender, Job, Result
from trainer.parallel.world import World


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed_step(world: World, contender: Contender, number: int) -> tuple[float, Result | None]:
    """The slowest rank's time. The limit, which has no result, gets the ranks' mean."""
    world.barrier()
    began = clock(world.device)
    result = contender.step(number)
    times = world.all_gather(clock(world.device) - began)
    return max(times) if result else sum(times) / len(times), result


def first_step(job: Job, build: Callable[[], Contender]) -> tuple[Contender, list[int]]:
    """Each stage's peak of bytes in tensors, from building the contender to the end of step 1."""
    world, mesh = job.world, job.plan.layout.mesh
    gc.collect()
    if world.device.type == "cuda":
        others = torch.cuda.memory_allocated(world.device)
        torch.cuda.reset_peak_memory_stats(world.device)
        (contender := build()).step(1)
        peak = torch.cuda.max_memory_allocated(world.device) - others
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and stop
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as trace:
            (contender := build()).step(1)
        peak = _traced_peak(trace.kineto_results.experimental_event_tree())
    peaks = world.all_gather(peak)
    return contender, [max(peaks[rank] for rank in mesh.stage_ranks(n)) for n in range(mesh.pp)]


def _traced_peak(events: list[Any]) -> int:
    """By address, since earlier contenders' tensors may be freed during the trace."""
    for event in events:
        events += event.children
    live: dict[int, int] = {}
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.tag == _EventType.Allocation:
            block = event.extra_fields
            held += max(0, block.alloc_size) - live.pop(block.ptr, 0)
            live[block.ptr], peak = max(0, block.alloc_size), max(peak, held)
    return peak


def say(world: World, message: str) -> None:
    if world.rank == 0:
        print(message, file=sys.stderr, flush=True)
