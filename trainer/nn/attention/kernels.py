"""Causal attention that stops at document boundaries, and at the edge of a sliding window.

Inputs are (sequences, seq_len, heads, head_dim), and results (tokens, heads x head_dim). A window
counts the query itself. In a tree, a token attends to its path, and a window compares depths.
A path may begin in the `past`, whose keys and values earlier microbatches lend. `sinks` has one
more score for each head's softmax.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from trainer import console
from trainer.models.blocks.attention import FLASH_HEAD_SIZES
from trainer.nn.attention import flash, paths
from trainer.nn.attention.blocks import BlockAttention, blocks_of
from trainer.nn.attention.keys import NO_PAST, Past
from trainer.nn.attention.sinks import attend_with_sinks, with_sinks
from trainer.nn.attention.tiles import TiledAttention, gains_from_tiles
from trainer.nn.batch import Batch

# The flash kernel takes grouped heads in every version. Only newer wrappers must be told so.
_GROUPING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)
_BANDED_QUERIES = 1024  # at most, in one call under a window's mask
USUAL_HEADS = flash.Heads(queries=4, keys=2, size=128, windowed=False)


def switch_cudnn_off() -> None:
    """PyTorch prefers cuDNN's attention on Hopper and Blackwell, which takes about a second to
    build a plan for each new shape. Code that is called for each document meets thousands."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def cudnn_if_whole(batch: Batch) -> Iterator[None]:
    """Allow cuDNN's attention where each sequence is one document, since those shapes repeat."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(batch.documents is None)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None = None,
    past: Past = NO_PAST,
    sinks: Tensor | None = None,
) -> list[Tensor]:
    """Attend without storing scores. The result comes in runs of tokens, for the caller to join."""
    sequences, seq_len = q.shape[:2]
    has_flash = q.is_cuda and _flash_takes(q.dtype, q.shape[-1])
    has_flash = has_flash and (sinks is None or varlen_serves_sinks(q.device))
    if batch.shares:
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        return _over_tree(q, k, v, batch, window, past, sinks, has_flash)
    if not has_flash:
        k, v = _ungrouped(q, k, v)
    window = min(window or seq_len, seq_len)
    if batch.documents is None and window == seq_len and (sinks is None or not has_flash):
        return [attend(q, k, v, sinks=sinks)]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    lengths = batch.documents.lengths if batch.documents else [seq_len] * sequences
    if has_flash:
        if batch.documents:
            edges = batch.documents.edges
        else:
            edges = torch.arange(0, len(q) + 1, seq_len, dtype=torch.int32, device=q.device)
        longest = max(lengths)
        window = window if window < longest else None
        spans = flash.Spans(edges, edges, longest, longest)
        kernel = flash.choose(q.device, _heads(q, k, window, sinks)).kernel or _varlen
        return [kernel(q, k, v, spans, window, sinks).flatten(1)]
    documents = zip(*(x.unsqueeze(0).split(lengths, 1) for x in (q, k, v)), strict=True)
    return [run for q, k, v in documents for run in _windowed(q, k, v, window, sinks)]


def _over_tree(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    past: Past,
    sinks: Tensor | None,
    has_flash: bool,
) -> list[Tensor]:
    assert batch.tree is not None
    if window and window >= batch.tree.lengths.max():
        window = None
    if has_flash:
        newer = flash.choose(q.device, _heads(q, k, window, sinks)._replace(shared=True)).kernel
        if newer or varlen_serves_chains(q.device):
            kernel = partial(newer or _varlen, sinks=sinks)
            return paths.by_chains(kernel, q, k, v, batch, window, past)
    if q.is_cpu and not window:
        pieces = *past.keys, k, *past.values, v
        out, logsumexp = BlockAttention.apply(batch.derived(blocks_of), q, *pieces)
        return [(out if sinks is None else with_sinks(out, logsumexp, sinks)).flatten(1)]
    return paths.under_masks(partial(attend, sinks=sinks), q, k, v, batch, window, past)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """On CUDA, grouped heads that no flash kernel takes would go to the one that stores scores."""
    copies = q.shape[-2] // k.shape[-2]
    if not q.is_cuda or copies == 1:
        return k, v
    return k.repeat_interleave(copies, -2), v.repeat_interleave(copies, -2)


def _heads(q: Tensor, k: Tensor, window: int | None, sinks: Tensor | None) -> flash.Heads:
    sizes = q.shape[1], k.shape[1], q.shape[2]
    return flash.Heads(*sizes, windowed=window is not None, has_sinks=sinks is not None)


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: flash.Spans,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    sides = window - 1 if window else -1, 0
    call = partial(varlen_attn, q, k, v, *spans, window_size=sides, **_GROUPING)
    if sinks is not None:
        out, logsumexp = call(return_aux=AuxRequest(lse=True))
        return with_sinks(out, logsumexp.T, sinks)
    result = call()
    assert isinstance(result, Tensor)
    return result


@cache
def varlen_serves_sinks(device: torch.device) -> bool:
    """Probe that `varlen_attn` stashes the very result that it returns, as `with_sinks` needs."""
    if reason := flash.mismatch(_varlen, device, USUAL_HEADS._replace(has_sinks=True)):
        console.say(
            f"varlen_attn is not used for attention with sinks, because {reason}. "
            "That attention takes a slower kernel."
        )
    return reason is None


@cache
def varlen_serves_chains(device: torch.device) -> bool:
    """Probe that `varlen_attn` aligns its mask and its window at the lower right."""
    for windowed in False, True:
        heads = USUAL_HEADS._replace(windowed=windowed, shared=True)
        if reason := flash.mismatch(_varlen, device, heads):
            console.say(
                f"varlen_attn is not used for shared prefixes or slices, because {reason}. "
                "Attention over those takes a slower kernel with a mask."
            )
            return False
    return True


def choice(
    device: torch.device, dtype: torch.dtype, heads: flash.Heads, packed: bool
) -> flash.Choice:
    """What `fused` calls for such heads. The first such question on a GPU probes the kernels."""
    if not (packed or heads.windowed or heads.shared):
        return flash.Choice("scaled_dot_product_attention", None, ())
    if device.type == "cuda" and _flash_takes(dtype, heads.size):
        chosen = flash.choose(device, heads)
        if not heads.shared or chosen.kernel or varlen_serves_chains(device):
            return chosen
    how = "over blocks of the tree" if heads.shared else "once for each document"
    return flash.Choice(f"scaled_dot_product_attention, {how}", None, ())


def _flash_takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Training refuses bf16 on the GPUs that are too old for the kernel."""
    return dtype == torch.bfloat16 and head_dim in FLASH_HEAD_SIZES


def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None) -> list[Tensor]:
    """One document. After its first window, each run of queries gets only the keys near it."""
    run = partial(attend, sinks=sinks)
    if q.shape[1] <= window:
        return [run(q, k, v)]
    runs = [run(*(x[:, :window] for x in (q, k, v)))]
    band = _band(window, q.device, q.dtype)
    for start in range(window, q.shape[1], len(band)):
        count = min(len(band), q.shape[1] - start)
        keys, values = (x[:, start - window : start + count] for x in (k, v))
        runs.append(run(q[:, start : start + count], keys, values, band[:count, : window + count]))
    return runs


@cache
def _band(window: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The mask of a run of queries over the window before it and itself. All calls share it."""
    queries = min(window, _BANDED_QUERIES)
    keys = window + queries + -(window + queries) % 16  # or CUDA's kernel would copy it to align it
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    return torch.where((ahead > 0) & (ahead <= window), 0, -torch.inf).to(dtype)


forget_masks = _band.cache_clear


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None
) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if sinks is not None:
        return attend_with_sinks(q, k, v, mask, sinks).flatten(2).flatten(0, 1)
    if mask is None and gains_from_tiles(q):
        out = TiledAttention.apply(q, k, v)
    else:
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
        )
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def unfused(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None = None, past: Past = NO_PAST
) -> Tensor:
    """Attend with plain products, which stash the scores."""
    if batch.shares and past.keys:
        k = torch.cat([*past.keys, k[0]])[None]
        v = torch.cat([*past.values, v[0]])[None]
    grouped = q.unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    scores = torch.einsum("bqkgd,bskd->bkgqs", grouped, k)
    barred = torch.where(_visible(batch, window), 0, -torch.inf).to(q.dtype)
    weights = (scores + barred[:, None, None]).softmax(-1)
    return torch.einsum("bkgqs,bskd->bqkgd", weights, v).flatten(2).flatten(0, 1)


def _visible(batch: Batch, window: int | None) -> Tensor:
    if batch.shares:
        return paths.visible(batch, window)[None]
    index = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    back = index[:, None] - index
    reach = batch.positions.clamp(max=(window or len(index)) - 1)
    return (back >= 0) & (back <= reach[:, :, None])
