"""Chooses among the installed versions of FlashAttention that are newer than PyTorch's own.

They are called through their own packages. PyTorch can activate them too, but only for the whole
process, where they would also serve other code's attention, and raise on its dropout.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer import console
from trainer.nn.attention.sinks import with_sinks
from trainer.nn.batch import to_device


class Spans(NamedTuple):
    """Each run of queries has a run of keys. The last query of a run is at its last key."""

    query_edges: Tensor  # int32, on the device
    key_edges: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Spans":
        edges = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys))
        query_edges, key_edges = (to_device(each, device) for each in edges)
        return cls(query_edges, key_edges, max(queries), max(keys))


class Kernel(Protocol):
    """Takes q, k and v as (tokens, heads, head_dim), and a sink for each head of q, if any."""

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Spans,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


class _Version(NamedTuple):
    name: str
    module: str
    capabilities: tuple[int, ...]  # the major compute capabilities that it runs on


_NEWEST_FIRST = (
    _Version("FlashAttention-4", "flash_attn.cute", (9, 10)),
    _Version("FlashAttention-3", "flash_attn_interface", (9,)),
)
_PROBE_KEYS = (300, 212)  # each document has several tiles, and ends inside one
_PROBE_CHAINS = (70, 150)  # the queries, where those documents share their other tokens
_PROBE_WINDOW = 100
_PROBE_SINK = 8.0  # it takes most of the weight
_ASKING_FOR_LOGSUMEXP = "return_lse", "return_attn_probs"  # in version 4, and in version 3
_TOLERANCE = 0.03  # of a result's norm; bf16's rounding gives a tenth of it


class Heads(NamedTuple):
    """What decides whether a kernel can serve a call."""

    queries: int
    keys: int
    size: int
    windowed: bool
    shared: bool = False  # whether chains have more keys than queries
    has_sinks: bool = False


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
            reason = mismatch(kernel, device, heads)
        except Exception as error:  # each of these packages fails in its own way
            if _is_absent(version.module, error):
                continue
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            reason = f"it fails with {type(error).__name__}: {cause}"
        if reason is None:
            return Choice(version.name, kernel, tuple(passed_over))
        case = " under a sliding window" * heads.windowed + " with shared prefixes" * heads.shared
        case += " with sinks" * heads.has_sinks
        passed_over.append(
            f"{version.name} is not used for heads of size {heads.size}{case}, because {reason}."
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
    spans: Spans,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    # The versions differ in how they spell "no window", and in whether they return the log-sums.
    sides = {"window_size": (window - 1, 0)} if window else {}
    edges = {"cu_seqlens_q": spans.query_edges, "cu_seqlens_k": spans.key_edges}
    lengths = {"max_seqlen_q": spans.most_queries, "max_seqlen_k": spans.most_keys}
    attend = partial(function, q, k, v, causal=True, **edges, **lengths, **sides)
    if sinks is None:
        result = attend()
        return result if isinstance(result, Tensor) else result[0]
    known = signature(function).parameters
    out, logsumexp, *_ = attend(**{name: True for name in _ASKING_FOR_LOGSUMEXP if name in known})
    return with_sinks(out, logsumexp.T, sinks)


@torch.enable_grad()
def mismatch(kernel: Kernel, device: torch.device, heads: Heads) -> str | None:
    """Run both directions on two documents, and say which result differs from that in fp32."""
    generator = torch.Generator(device).manual_seed(0)
    queries = _PROBE_CHAINS if heads.shared else _PROBE_KEYS

    def random(lengths: Sequence[int], count: int) -> Tensor:
        shape = sum(lengths), count, heads.size
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    q = random(queries, heads.queries).requires_grad_()
    k, v = (random(_PROBE_KEYS, heads.keys).requires_grad_() for _ in range(2))
    grad_out = random(queries, heads.queries)
    spans = Spans.of(queries, _PROBE_KEYS, device)
    window = _PROBE_WINDOW if heads.windowed else None
    sinks = torch.full((heads.queries,), _PROBE_SINK, device=device) if heads.has_sinks else None
    outs = kernel(q, k, v, spans, window, sinks), _in_fp32(q, k, v, queries[0], window, sinks)
    found, wanted = ((out, *torch.autograd.grad(out, (q, k, v), grad_out)) for out in outs)
    names = "output", "gradient of the queries", "gradient of the keys", "gradient of the values"
    return differing(names, found, wanted)


def differing(
    names: Sequence[str], found: Sequence[Tensor], wanted: Sequence[Tensor]
) -> str | None:
    """Say which of a kernel's results is further off than bf16 explains."""
    for name, ours, right in zip(names, found, wanted, strict=True):
        error = ((ours - right).float().norm() / right.float().norm()).item()
        if not error < _TOLERANCE:
            return f"its {name} has a relative error of {error:.2g}"
    return None


def _in_fp32(
    q: Tensor, k: Tensor, v: Tensor, first_queries: int, window: int | None, sinks: Tensor | None
) -> Tensor:
    index = torch.arange(len(k), device=q.device)
    border = _PROBE_KEYS[0]
    second_queries = len(q) - first_queries
    rows = torch.cat([index[border - first_queries : border], index[-second_queries:]])[:, None]
    back = rows - index
    visible = (back >= 0) & (back < (window or len(k))) & ((rows >= border) == (index >= border))
    # Grouped heads would go to the kernel that stores scores.
    copies = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    queries, keys, values = (x.transpose(0, 1)[None] for x in copies)
    out = F.scaled_dot_product_attention(queries, keys, values, visible)
    if sinks is not None:
        scores = (queries @ keys.mT * q.shape[2] ** -0.5).where(visible, -torch.inf)
        out = out * (scores.logsumexp(3, keepdim=True) - sinks[:, None, None]).sigmoid()
    return out[0].transpose(0, 1).to(q.dtype)
