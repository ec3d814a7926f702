"""Chooses among the installed versions of FlashAttention that are newer than PyTorch's own.

They are called through their own packages. PyTorch can activate them too, but only for the whole
process, where they would also serve other code's attention, and raise on its dropout.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer import console

# Takes q, k and v as (tokens, heads, head_dim), the documents' edges, the longest document's
# length, and the window or None.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, int | None], Tensor]


class _Version(NamedTuple):
    name: str
    module: str
    capabilities: tuple[int, ...]  # the major compute capabilities that it runs on


_NEWEST_FIRST = (
    _Version("FlashAttention-4", "flash_attn.cute", (9, 10)),
    _Version("FlashAttention-3", "flash_attn_interface", (9,)),
)
_PROBE_EDGES = (0, 300, 512)  # each document has several tiles, and ends inside one
_PROBE_WINDOW = 100
_TOLERANCE = 0.03  # of a result's norm; bf16's rounding gives a tenth of it


class Heads(NamedTuple):
    """What decides whether a kernel can serve a call."""

    queries: int
    keys: int
    size: int
    windowed: bool


class Choice(NamedTuple):
    name: str
    kernel: Kernel | None  # None for PyTorch's own
    passed_over: tuple[str, ...]  # a sentence for each installed version that failed


@cache
def choose(device: torch.device, heads: Heads) -> Choice:
    """Return the newest version that gives the right results for such heads."""
    capability = torch.cuda.get_device_capability(device)[0]
    passed_over: list[str] = []
    for version in _NEWEST_FIRST:
        if capability not in version.capabilities:
            continue
        try:
            kernel = partial(_call, import_module(version.module).flash_attn_varlen_func)
            reason = _mismatch(kernel, device, heads)
        except Exception as error:  # each of these packages fails in its own way
            if _is_absent(version.module, error):
                continue
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            reason = f"it fails with {type(error).__name__}: {cause}"
        if reason is None:
            return Choice(version.name, kernel, tuple(passed_over))
        window = " under a sliding window" if heads.windowed else ""
        passed_over.append(
            f"{version.name} is not used for heads of size {heads.size}{window}, because {reason}."
        )
        console.say(f"{passed_over[-1]} Attention takes the next older kernel.")
    return Choice("varlen_attn (FlashAttention-2)", None, tuple(passed_over))


def _is_absent(module: str, error: Exception) -> bool:
    """Whether the module itself is missing, and not one that it imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


def _call(
    function: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    edges: Tensor,
    longest: int,
    window: int | None,
) -> Tensor:
    # The versions differ in how they spell "no window", and in whether they return the log-sums.
    sides = {"window_size": (window - 1, 0)} if window else {}
    lengths = {"max_seqlen_q": longest, "max_seqlen_k": longest}
    result = function(
        q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges, causal=True, **lengths, **sides
    )
    return result if isinstance(result, Tensor) else result[0]


@torch.enable_grad()
def _mismatch(kernel: Kernel, device: torch.device, heads: Heads) -> str | None:
    """Run both directions on two documents, and say which result differs from that in fp32."""
    generator = torch.Generator(device).manual_seed(0)

    def random(count: int) -> Tensor:
        shape = _PROBE_EDGES[-1], count, heads.size
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    q, k, v = (random(count).requires_grad_() for count in (heads.queries, heads.keys, heads.keys))
    grad_out = random(heads.queries)
    edges = torch.tensor(_PROBE_EDGES, dtype=torch.int32, device=device)
    window = _PROBE_WINDOW if heads.windowed else None
    found, wanted = (
        (out, *torch.autograd.grad(out, (q, k, v), grad_out))
        for out in (kernel(q, k, v, edges, _PROBE_EDGES[1], window), _in_fp32(q, k, v, window))
    )
    names = "output", "gradient of the queries", "gradient of the keys", "gradient of the values"
    for name, ours, right in zip(names, found, wanted, strict=True):
        error = ((ours - right).float().norm() / right.float().norm()).item()
        if not error < _TOLERANCE:
            return f"its {name} has a relative error of {error:.2g}"
    return None


def _in_fp32(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    index = torch.arange(len(q), device=q.device)
    back = index[:, None] - index
    in_second = index >= _PROBE_EDGES[1]
    visible = (back >= 0) & (back < (window or len(q))) & (in_second[:, None] == in_second)
    # Grouped heads would go to the kernel that stores scores.
    copies = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    queries, keys, values = (x.transpose(0, 1)[None] for x in copies)
    out = F.scaled_dot_product_attention(queries, keys, values, visible)
    return out[0].transpose(0, 1).to(q.dtype)
