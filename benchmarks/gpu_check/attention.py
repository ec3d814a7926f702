"""What the choice among attention kernels rests on: cuDNN's cost for a new shape, and its gain."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from trainer.doctor.devices import synchronize
from trainer.engine.devices import usable_gpu

_NEW_SHAPES = 4


def measure(device: torch.device, length: int) -> dict[str, float]:
    """Training allows cuDNN only where shapes repeat. PyTorch prefers it from Hopper on."""

    def call_ms(tokens: int) -> float:
        x = torch.randn(1, 16, tokens, 128, device=device, dtype=torch.bfloat16).requires_grad_()
        synchronize(device)
        began = time.perf_counter()
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        synchronize(device)
        return (time.perf_counter() - began) * 1e3

    figures = {}
    for name, allowed in (("without_cudnn", False), ("with_cudnn", True)):
        torch.backends.cuda.enable_cudnn_sdp(allowed)
        figures[f"repeated_shape_ms_{name}"] = min(call_ms(length) for _ in range(3))
        new_ms = (call_ms(length - 1 - n) for n in range(_NEW_SHAPES))
        figures[f"new_shape_ms_{name}"] = statistics.median(new_ms)
    return figures


if __name__ == "__main__":
    found = (
        measure(usable_gpu(0), 4096) if sys.argv[1] == "cuda" else measure(torch.device("cpu"), 16)
    )
    Path("attention.json").write_text(json.dumps(found))
