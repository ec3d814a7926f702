"""The peak of the bytes that tensors hold."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch._C import _autograd, _profiler

_CLEARLY_LONGER = 1.05
_LOG_ERRORS = 2


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def release_freed_memory() -> None:
    """Hand back what glibc keeps for the next step. Set-up frees sizes that never return."""
    with suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


class MemoryMeter:
    """CUDA's allocator keeps count. The CPU's does not, so there the first step's allocations
    are traced, and that figure stands until a step has a clearly longer microbatch."""

    def __init__(self, device: torch.device, resident_bytes: int) -> None:
        self._device = device
        self.resident_bytes = resident_bytes
        self.peak_bytes = self.reserved_bytes = 0
        self._traced_tokens = 0

    @contextmanager
    def measuring(self, tokens: int = 0) -> Iterator[None]:
        """`tokens` are those of the step's longest microbatch."""
        is_known = self.peak_bytes and tokens <= _CLEARLY_LONGER * self._traced_tokens
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            yield
            self.peak_bytes = torch.cuda.max_memory_allocated(self._device)
            self.reserved_bytes = torch.cuda.max_memory_reserved(self._device)
        elif is_known or _autograd._profiler_enabled():
            yield
        else:
            with _without_warnings(), _allocations() as changes:
                yield
            self.peak_bytes = max(self.peak_bytes, self.resident_bytes + _peak(changes))
            self._traced_tokens = tokens


def _peak(changes: list[tuple[int, int]]) -> int:
    """A block that one of gloo's threads frees leaves no event, so it counts only for a moment."""
    live: dict[int, int] = {}
    paired = set()
    for number, (address, size) in enumerate(changes):
        if size > 0:
            live[address] = number
        elif address in live and changes[live[address]][1] == -size:
            paired |= {live.pop(address), number}
    peak = held = 0
    for number, (_, size) in enumerate(changes):
        peak = max(peak, held + size)
        held += size if number in paired else 0
    return peak


@contextmanager
def _without_warnings() -> Iterator[None]:
    """A step may free what is older than it, such as RoPE's table when that grows. The profiler
    warns of that from C++, whose level of logging Python cannot set."""
    level = ctypes.c_int()
    with suppress(ValueError):  # a build that logs through glog
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    before = level.value
    level.value = max(before, _LOG_ERRORS)
    try:
        yield
    finally:
        level.value = before


@contextmanager
def _allocations() -> Iterator[list[tuple[int, int]]]:
    """Addresses and signed sizes, from PyTorch's profiler with only its memory events on, which
    `torch.profiler` does not offer."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and stop
    state = _profiler.ProfilerState.KINETO
    extras = _profiler._ExperimentalConfig()
    config = _profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    activities = {_profiler.ProfilerActivity.CPU}
    changes: list[tuple[int, int]] = []
    _autograd._prepare_profiler(config, activities)
    scopes = {_profiler.RecordScope.USER_SCOPE}  # the stub lacks this argument
    _autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]
    try:
        yield changes
    finally:
        events = _autograd._disable_profiler().experimental_event_tree()
    for event in events:
        events.extend(event.children)
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if isinstance(fields := event.extra_fields, _profiler._ExtraFields_Allocation):
            changes.append((fields.ptr, fields.alloc_size))
