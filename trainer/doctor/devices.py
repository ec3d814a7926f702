"""What one rank finds out about its own device."""

import importlib.metadata
import math
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

import trainer
from trainer.backends.backend import backend_of
from trainer.config.schema import Config, HardwareConfig
from trainer.data.sequences import Sequences
from trainer.engine import kernels
from trainer.errors import RunError
from trainer.nn.attention import flash
from trainer.nn.attention import kernels as attention
from trainer.nn.batch import Batch, microbatches
from trainer.nn.unit import DTYPES
from trainer.planning.hardware import BF16_CAPABILITY, GIB, driver_version, resolve_hardware
from trainer.training.describe import describe


class _Sizes(NamedTuple):
    matrix: int
    copied_bytes: int
    seq_len: int
    heads: int


_SIZES = {"cuda": _Sizes(8192, 2**29, 4096, 16), "cpu": _Sizes(256, 2**25, 256, 1)}
_TIMED_HEAD_DIM = 128
_CHECKED_LENGTH = 64
_LEAST_TRIALS = 3
_TRIALS_S = 0.15
_SMALL_KERNELS = 200
# Far above rounding, and far below what a wrong product or a wrong mask gives.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}


def versions() -> dict[str, str]:
    found = {"stagewise": trainer.__version__, "python": platform.python_version()}
    found["deepspeed"] = importlib.metadata.version("deepspeed")
    found["torch"] = str(torch.__version__)
    found |= kernels.package_versions()
    if driver := driver_version():
        found["driver"] = driver
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def identify(config: Config, device: torch.device) -> dict[str, Any]:
    """The fields of `readings.DeviceReading` that name the device and its memory."""
    threads = torch.get_num_threads()
    if device.type == "cpu":
        name = f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}"
        own = resolve_hardware(replace(config, hardware=HardwareConfig(device="cpu"))).hardware
        return {"device": "cpu", "name": name, "memory_gib": own.memory_gib, "threads": threads}
    card = torch.cuda.get_device_properties(device)
    free, total = torch.cuda.mem_get_info(device)
    return {
        "device": str(device),
        "name": card.name,
        "uuid": str(card.uuid),
        "memory_gib": total / GIB,
        "free_memory_gib": free / GIB,
        "threads": threads,
        "visible_gpus": torch.cuda.device_count(),
    }


def check_attention(config: Config, device: torch.device) -> flash.Choice:
    """Return the kernel that training would use. That of a native model is checked on its heads."""
    model = describe(config)
    chosen = kernels.attention_kernel(config, model, device)
    backend = backend_of(model)
    heads = backend.attention_heads(config)
    if not heads or backend.attention_name():
        return chosen
    dtype = DTYPES[config.train.precision]
    window = _CHECKED_LENGTH // 2 if heads.windowed else None
    batch = _batch(device, _CHECKED_LENGTH, 2 if config.data.document_mask else 1)
    q, k, v = (
        torch.randn(*batch.tokens.shape, count, heads.size, device=device, dtype=dtype)
        for count in (heads.queries, heads.keys, heads.keys)
    )
    wanted = attention.unfused(q.float(), k.float(), v.float(), batch, window)
    with attention.cudnn_if_whole(batch):
        found = torch.cat(attention.fused(q, k, v, batch, window))
    _require_close(found, wanted, dtype, chosen.name)
    return chosen


def benchmark(config: Config, device: torch.device) -> dict[str, float]:
    """Measure the rates of `readings.DeviceReading`. A wrong result raises RunError."""
    sizes = _SIZES[device.type]
    if device.type == "cpu":  # work for every thread, yet little enough to fit one time slice
        threads = torch.get_num_threads()
        sizes = sizes._replace(matrix=sizes.matrix * round(threads ** (1 / 3)), heads=threads)
    rates = {"fp32_tflops": _product_tflops(device, torch.float32, sizes.matrix)}
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= BF16_CAPABILITY:
        rates["bf16_tflops"] = _product_tflops(device, torch.bfloat16, sizes.matrix)
    rates["attention_tflops"] = _attention_tflops(config, device, sizes)
    rates["memory_gb_per_s"] = _memory_gb_per_s(device, sizes.copied_bytes)
    few = torch.zeros(8, device=device)
    launches_s = _best_s(device, lambda: [few.add_(1) for _ in range(_SMALL_KERNELS)])
    rates["kernel_us"] = launches_s / _SMALL_KERNELS * 1e6
    if device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL allocates outside of torch's cache
    return rates


def product_timer(config: Config, device: torch.device) -> Callable[[], float]:
    """Return a function that times a product in the job's precision, and allocates nothing."""
    size = _SIZES[device.type].matrix
    dtype = DTYPES[config.train.precision]
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return lambda: _best_s(device, lambda: torch.mm(left, right, out=out))


def outside_torch_gib(device: torch.device) -> float:
    """The memory of a GPU that is in use, and that torch's allocator does not hold."""
    if device.type != "cuda":
        return 0.0
    free, total = torch.cuda.mem_get_info(device)
    return (total - free - torch.cuda.memory_reserved(device)) / GIB


def synchronize(device: torch.device) -> None:
    """Wait for this rank's own work, and not for a receive that it has only posted."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _best_s(device: torch.device, work: Callable[[], object]) -> float:
    """The fastest of several trials, since other load on the host only ever adds time."""
    work()
    synchronize(device)
    times: list[float] = []
    while len(times) < _LEAST_TRIALS or sum(times) < _TRIALS_S:
        began = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _product_tflops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = _best_s(device, lambda: torch.mm(left, right, out=out))
    # Freivalds' check covers every value of the product at the cost of three thin ones.
    probe = torch.randn(size, device=device)
    wanted = left.float() @ (right.float() @ probe)
    _require_close(out.float() @ probe, wanted, dtype, "A matrix product")
    return 2 * size**3 / seconds / 1e12


def _memory_gb_per_s(device: torch.device, size_bytes: int) -> float:
    source = torch.arange(size_bytes // 4, dtype=torch.int32, device=device)
    target = torch.empty_like(source)
    seconds = _best_s(device, lambda: target.copy_(source))
    if not torch.equal(source, target):
        raise RunError("A copy in the device's memory differs from its source.")
    return 2 * size_bytes / seconds / 1e9


def _attention_tflops(config: Config, device: torch.device, sizes: _Sizes) -> float:
    """Plans count the causal half of two products forward and five backward, and so does this."""
    documents = 2 if config.data.document_mask else 1
    batch = _batch(device, sizes.seq_len, documents)
    dtype = DTYPES[config.train.precision]
    shape = (*batch.tokens.shape, sizes.heads, _TIMED_HEAD_DIM)
    q, k, v = (torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in "qkv")

    def forward_and_backward() -> None:
        with attention.cudnn_if_whole(batch):
            outputs = attention.fused(q, k, v, batch)
        torch.autograd.grad(outputs, (q, k, v), [out.detach() for out in outputs])

    product_flops = 2 * documents * sizes.heads * sizes.seq_len**2 * _TIMED_HEAD_DIM
    return (2 + 5) / 2 * product_flops / _best_s(device, forward_and_backward) / 1e12


def _batch(device: torch.device, length: int, documents: int) -> Batch:
    positions = np.tile(np.arange(length), (1, documents))
    return microbatches(Sequences(positions, positions, positions), 1, device)[0]


def _require_close(
    found: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, what: str
) -> None:
    error = float((found.float() - wanted).norm() / wanted.norm())
    if math.isnan(error) or error > _TOLERANCE[dtype]:
        raise RunError(f"{what} gave a wrong result in {dtype}: its relative error is {error:.2g}.")
