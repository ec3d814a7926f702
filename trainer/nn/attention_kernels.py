"""Causal attention that stops at document boundaries, and at the edge of a sliding window.

Inputs are (sequences, seq_len, heads, head_dim), and results (tokens, heads x head_dim). A window
counts the query itself.
"""

from contextlib import suppress
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.models.blocks.attention import FLASH_HEAD_SIZES
from trainer.nn.attention_tiles import TiledAttention, gains_from_tiles
from trainer.nn.batch import Batch, Documents

# The flash kernel takes grouped heads in every version. Only newer wrappers must be told so.
_GROUPING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)
_BANDED_QUERIES = 1024  # at most, in one call under a window's mask
# By the GPU's generation, the kernels that are newer than FlashAttention-2, the newest first.
_NEWER_KERNELS = {
    9: {"FA4": "flash_attn.cute.interface", "FA3": "flash_attn_interface"},
    10: {"FA4": "flash_attn.cute.interface"},
}
_USUAL_HEAD_SIZE = 128
_tried_head_sizes = {_USUAL_HEAD_SIZE}


def use_newest_kernel(device: torch.device) -> None:
    """Make `varlen_attn` use the newest FlashAttention that is installed and runs on this GPU."""
    attention = torch.nn.attention
    for name, module in _NEWER_KERNELS.get(torch.cuda.get_device_capability(device)[0], {}).items():
        with suppress(Exception):  # a broken installation may raise anything
            import_module(module)
            attention.activate_flash_attention_impl(name)
            if _newer_kernel_works(device, _USUAL_HEAD_SIZE):
                return
            attention.restore_flash_attention_impl()


def _try_head_size(device: torch.device, head_dim: int) -> None:
    """Go back to PyTorch's own kernel if the newer one fails on a size that is new to it."""
    attention = torch.nn.attention
    if head_dim not in _tried_head_sizes and attention.current_flash_attention_impl():
        _tried_head_sizes.add(head_dim)
        if not _newer_kernel_works(device, head_dim):
            attention.restore_flash_attention_impl()


@torch.enable_grad()
def _newer_kernel_works(device: torch.device, head_dim: int) -> bool:
    """Try both directions on grouped heads, two documents and a window, against plain products."""
    tokens, generator = 256, torch.Generator(device).manual_seed(0)
    positions = torch.arange(tokens, device=device)[None] % 160
    edges = torch.tensor([0, 160, tokens], dtype=torch.int32, device=device)
    batch = Batch(positions, positions, positions, Documents([160, tokens - 160], edges))
    x = torch.randn(1, tokens, 4, head_dim, generator=generator, device=device).bfloat16()
    q, k, v = x.requires_grad_().split([2, 1, 1], 2)
    try:
        results = torch.cat(fused(q, k, v, batch, 100)), unfused(q, k, v, batch, 100)
        ours, plain = (
            torch.autograd.grad(y.square().sum(), x, retain_graph=True)[0] for y in results
        )
    except Exception:  # each of these packages refuses in its own way
        return False
    return bool((ours - plain).norm() < 0.05 * plain.norm())


def fused(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None = None) -> list[Tensor]:
    """Attend without storing scores. The result comes in runs of tokens, for the caller to join."""
    (sequences, seq_len), flash = q.shape[:2], _has_flash(q)
    if q.is_cuda and not flash and (copies := q.shape[2] // k.shape[2]) > 1:
        # Grouped heads would go to the kernel that stores scores.
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
    window = min(window or seq_len, seq_len)
    if batch.documents is None and window == seq_len:
        return [_attend(q, k, v)]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    lengths = batch.documents.lengths if batch.documents else [seq_len] * sequences
    if flash:
        _try_head_size(q.device, q.shape[-1])
        if batch.documents:
            edges = batch.documents.edges
        else:
            edges = torch.arange(0, len(q) + 1, seq_len, dtype=torch.int32, device=q.device)
        longest = max(lengths)
        sides = window - 1 if window < longest else -1, 0
        out = varlen_attn(q, k, v, edges, edges, longest, longest, window_size=sides, **_GROUPING)
        assert isinstance(out, Tensor)
        return [out.flatten(1)]
    documents = zip(*(x.unsqueeze(0).split(lengths, 1) for x in (q, k, v)), strict=True)
    return [run for q, k, v in documents for run in _windowed(q, k, v, window)]


def kernel_name(device: torch.device, dtype: torch.dtype, head_dim: int, packed: bool) -> str:
    """What `fused` calls for such heads, in words. A window counts as `packed`."""
    if not packed:
        return "scaled_dot_product_attention"
    if _has_flash(torch.empty(head_dim, device=device, dtype=dtype)):
        version = torch.nn.attention.current_flash_attention_impl() or "flash attention"
        return f"varlen_attn ({version})"
    return "scaled_dot_product_attention, once for each document"


def _has_flash(q: Tensor) -> bool:
    """Training refuses bf16 on the GPUs that are too old for the kernel."""
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] in FLASH_HEAD_SIZES


def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """One document. After its first window, each run of queries gets only the keys near it."""
    if q.shape[1] <= window:
        return [_attend(q, k, v)]
    runs, band = [_attend(*(x[:, :window] for x in (q, k, v)))], _band(window, q.device, q.dtype)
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
    back, reach = index[:, None] - index, batch.positions.clamp(max=(window or len(index)) - 1)
    barred = torch.where((back >= 0) & (back <= reach[:, :, None]), 0, -torch.inf).to(q.dtype)
    del back
    weights = (scores + barred[:, None, None]).softmax(-1)
    return torch.einsum("bkgqs,bskd->bqkgd", weights, v).flatten(2).flatten(0, 1)
