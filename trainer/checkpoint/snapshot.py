"""The copy of a rank's state in host memory, from which a background save is written."""

import resource
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from trainer.nn.state import Fragment
from trainer.parallel.world import World
from trainer.planning.hardware import GIB

_USABLE = 0.9  # of the free memory; the rest is for the file system's buffers and for other work
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroup versions 2 and 1: the mount, the limit's file, and the count that leaves out caches.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


class _MemoryUse(NamedTuple):
    """One rank's figures, in bytes."""

    asked: int
    resident: int
    peak: int
    free_on_host: int


def free_host_bytes() -> int:
    """The memory that this process can still take, within any limit of a container or of SLURM."""
    free: int = psutil.virtual_memory().available
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit, used = _CGROUPS[controller]
            for group in (Path(mount + path), *Path(mount + path).parents):
                with suppress(OSError, ValueError, KeyError):  # this group has no limit
                    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    free = min(free, int((group / limit).read_text()) - int(counts[used]))
    return free


def lack_of_room(world: World, size_bytes: int, limit_gib: float | None) -> str | None:
    """Describe a host that has no room for what its ranks ask. All ranks get the same answer."""
    own = _MemoryUse(
        size_bytes,
        psutil.Process().memory_info().rss,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        free_host_bytes(),
    )
    hosts: dict[str, list[_MemoryUse]] = defaultdict(list)
    for host, use in world.all_gather((world.host, own)):
        hosts[host].append(use)
    for host, ranks in hosts.items():
        # Between steps a rank has given back memory that the next step will take again.
        free = min(r.free_on_host for r in ranks) - sum(r.peak - r.resident for r in ranks)
        if limit_gib is not None:
            free = min(free, int(limit_gib * GIB) - sum(r.peak for r in ranks))
        needed = sum(r.asked for r in ranks)
        room = max(0, free * _USABLE)
        if needed > room:
            return f"{host} has room for {room / GIB:.3g} GiB of the {needed / GIB:.3g} GiB"
    return None


def _tensors(fragments: list[Fragment]) -> list[Tensor]:
    return [tensor for fragment in fragments for tensor in fragment.values.values()]


class Snapshot:
    """One buffer, which is used for every save because new memory is slow to touch and to pin."""

    def __init__(self, fragments: list[Fragment]) -> None:
        tensors = _tensors(fragments)
        self._buffer = torch.empty(sum(map(len, tensors)), dtype=torch.float32, device="cpu")
        if tensors and tensors[0].is_cuda:
            self._pin(tensors[0].device)

    def _pin(self, device: torch.device) -> None:
        """`pin_memory=True` would round the size up to a power of two."""
        runtime = torch.cuda.cudart()
        address = self._buffer.data_ptr()
        if int(runtime.cudaHostRegister(address, self._buffer.nbytes, 0)) == 0:
            weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False
        else:
            # The copy works unpinned too. CUDA reports the failure again at the next kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=device)

    def take(self, fragments: list[Fragment]) -> list[Fragment]:
        """Return the fragments with copied values, which stay as they are until the next call."""
        copies = iter(self._buffer.split([len(tensor) for tensor in _tensors(fragments)]))
        return [
            replace(
                f, values={name: next(copies).copy_(t.detach()) for name, t in f.values.items()}
            )
            for f in fragments
        ]
