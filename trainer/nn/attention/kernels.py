"""Causal attention that stops at document boundaries, and at the edge of a sliding window.

Inputs are (sequences, seq_len, heads, head_dim), and results (tokens, heads x head_dim). A window
counts the query itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.models.blocks.attention import FLASH_HEAD_SIZES
from trainer.nn.attention import flash
from trainer.nn.attention.tiles import TiledAttention, gains_from_tiles
from trainer.nn.batch import Batch

# The flash kernel takes grouped heads in every version. Only newer wrappers must be told so.
_GROUPING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)
_BANDED_QUERIES = 1024  # at most, in one call under a window's mask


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


def fused(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None = None) -> list[Tensor]:
    """Attend without storing scores. The result comes in runs of tokens, for the caller to join."""
    sequences, seq_len = q.shape[:2]
    has_flash = q.is_cuda and _flash_takes(q.dtype, q.shape[-1])
    if q.is_cuda and not has_flash and (copies := q.shape[2] // k.shape[2]) > 1:
        # Grouped heads would go to the kernel that stores scores.
        k = k.repeat_interleave(copies, 2)
        v = v.repeat_interleave(copies, 2)
    window = min(window or seq_len, seq_len)
    if batch.documents is None and window == seq_len:
        return [_attend(q, k, v)]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    lengths = batch.documents.lengths if batch.documents else [seq_len] * sequences
    if has_flash:
        if batch.documents:
            edges = batch.documents.edges
        else:
            edges = torch.arange(0, len(q) + 1, seq_len, dtype=torch.int32, device=q.device)
        longest = max(lengths)
        return [_varlen(q, k, v, edges, longest, window if window < longest else None).flatten(1)]
    documents = zip(*(x.unsqueeze(0).split(lengths, 1) for x in (q, k, v)), strict=True)
    return [run for q, k, v in documents for run in _windowed(q, k, v, window)]


def _varlen(
    q: Tensor, k: Tensor, v: Tensor, edges: Tensor, longest: int, window: int | None
) -> Tensor:
    heads = flash.Heads(q.shape[1], k.shape[1], q.shape[2], windowed=window is not None)
    if newer := flash.choose(q.device, heads).kernel:
        return newer(q, k, v, edges, longest, window)
    sides = window - 1 if window else -1, 0
    out = varlen_attn(q, k, v, edges, edges, longest, longest, window_size=sides, **_GROUPING)
    assert isinstance(out, Tensor)
    return out


def choice(
    device: torch.device, dtype: torch.dtype, heads: flash.Heads, packed: bool
) -> flash.Choice:
    """What `fused` calls for such heads."""
    if not (packed or heads.windowed):
        return flash.Choice("scaled_dot_product_attention", None, ())
    if device.type == "cuda" and _flash_takes(dtype, heads.size):
        return flash.choose(device, heads)
    return flash.Choice("scaled_dot_product_attention, once for each document", None, ())


def _flash_takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Training refuses bf16 on the GPUs that are too old for the kernel."""
    return dtype == torch.bfloat16 and head_dim in FLASH_HEAD_SIZES


def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """One document. After its first window, each run of queries gets only the keys near it."""
    if q.shape[1] <= window:
        return [_attend(q, k, v)]
    runs = [_attend(*(x[:, :window] for x in (q, k, v)))]
    band = _band(window, q.device, q.dtype)
    for start in range(window, q.shape[1], len(band)):
        count = min(len(band), q.shape[1] - start)
        keys, values = (x[:, start - window : start + count] for x in (k, v))
        runs.append(
            _attend(q[:, start : start + count], keys, values, band[:count, : window + count])
        )
    return runs


@cache
def _band(window: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The mask of a run of queries over the window before it and itself. All calls share it."""
    queries = min(window, _BANDED_QUERIES)
    keys = window + queries + -(window + queries) % 16  # or CUDA's kernel would copy it to align it
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    return torch.where((ahead > 0) & (ahead <= window), 0, -torch.inf).to(dtype)


forget_masks = _band.cache_clear


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if mask is None and gains_from_tiles(q):
        out = TiledAttention.apply(q, k, v)
    else:
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
        )
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def unfused(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None = None) -> Tensor:
    """Attend with plain products, which stash the scores."""
    grouped = q.unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    scores = torch.einsum("bqkgd,bskd->bkgqs", grouped, k)
    index = torch.arange(q.shape[1], device=q.device)
    back = index[:, None] - index
    reach = batch.positions.clamp(max=(window or len(index)) - 1)
    barred = torch.where((back >= 0) & (back <= reach[:, :, None]), 0, -torch.inf).to(q.dtype)
    del back
    weights = (scores + barred[:, None, None]).softmax(-1)
    return torch.einsum("bkgqs,bskd->bqkgd", weights, v).flatten(2).flatten(0, 1)
