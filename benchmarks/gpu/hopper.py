"""Takes a function through Inductor and Triton to machine code for an H100, with no GPU at hand.

It changes torch for good, and needs the `triton` package.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.utils._triton

_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block_optin=227 * 1024,
)


class Built(NamedTuple):
    moved_bytes: int  # by Inductor's own count, over all the kernels that it makes
    kernels: int


def install() -> None:
    """Call this before Inductor is imported."""
    torch.cuda.get_device_properties = lambda device=None: _H100
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda.device_count = lambda: 1
    from torch._dynamo.device_interface import CudaInterface

    CudaInterface.is_bf16_supported = torch.cuda.is_bf16_supported
    CudaInterface.get_device_properties = torch.cuda.get_device_properties
    CudaInterface.current_device = torch.cuda.current_device
    torch.utils._triton.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "sm_90"


def build(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Built:
    """`args` holds fake CUDA tensors. As in training, the number of tokens stays symbolic."""
    from torch._inductor import codecache, config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None
    sources, moved = [], []

    class Generated(Exception):
        pass

    def generate(graph: GraphLowering) -> None:
        code = graph.codegen()[0].value
        moved.append(graph.count_bytes()[0])
        with patch.object(AsyncCompile, "triton", lambda _, *found, **__: sources.append(found)):
            exec(code.partition("async_compile.wait")[0], {})
        raise Generated

    settings = options | {"force_disable_caches": True, "compile_threads": 1}
    config.use_static_cuda_launcher = config.use_static_triton_launcher = (
        False  # they drop the code
    )
    torch._dynamo.reset()
    with patch.object(GraphLowering, "compile_to_module", generate), config.patch(settings):
        try:
            torch.compile(function, fullgraph=True, dynamic=False)(*args)
        except Exception:
            if not sources:
                raise
    for name, source in sources:
        kernel = getattr(codecache.PyCodeCache.load(source), name)
        assert len(kernel.configs) == 1, f"{name} would be tuned by timing."
        assert (
            ".target sm_90"
            in (binary := kernel._precompile_config(kernel.configs[0]).kernel).asm["ptx"]
        )
        assert binary.asm["cubin"]
    return Built(moved[0], len(sources))
