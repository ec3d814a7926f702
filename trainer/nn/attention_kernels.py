"""Causal attention that stops at document boundaries.

Inputs are (sequences, seq_len, heads, head_dim), and results (tokens, heads x head_dim).
"""

from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.models.footprint import FLASH_HEAD_SIZES
from trainer.nn.batch import Batch

# The flash kernel takes grouped heads in every version. Only newer wrappers must be told so.
_GROUPING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)


def visible(positions: Tensor) -> Tensor:
    """(sequences, query, key): whether the key is in the query's document, and not after it."""
    index = torch.arange(positions.shape[1], device=positions.device)
    back = index[:, None] - index
    return (back >= 0) & (back <= positions[:, :, None])


def fused(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> list[Tensor]:
    """Stores no scores and no mask. Gives the result in runs of tokens, for the caller to join."""
    if batch.documents is None:
        return [_causal(q, k, v)]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    lengths, edges = batch.documents.lengths, batch.documents.edges
    if _has_flash(q):
        longest = max(lengths)
        out = varlen_attn(q, k, v, edges, edges, longest, longest, window_size=(-1, 0), **_GROUPING)
        assert isinstance(out, Tensor)
        return [out.flatten(1)]
    documents = zip(*(x.unsqueeze(0).split(lengths, 1) for x in (q, k, v)), strict=True)
    return [_causal(*document) for document in documents]


def kernel_name(device: torch.device, dtype: torch.dtype, head_dim: int, packed: bool) -> str:
    """What `fused` calls for such heads, in words."""
    if not packed:
        return "scaled_dot_product_attention"
    if _has_flash(torch.empty(head_dim, device=device, dtype=dtype)):
        return "varlen_attn (flash attention)"
    return "scaled_dot_product_attention, once for each document"


def _has_flash(q: Tensor) -> bool:
    """Training refuses bf16 on the GPUs that are too old for the kernel."""
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] in FLASH_HEAD_SIZES


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    copies = q.shape[-2] // k.shape[-2]
    return (
        (k, v)
        if copies == 1
        else (k.repeat_interleave(copies, -2), v.repeat_interleave(copies, -2))
    )


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda and not _has_flash(q):  # grouped heads would go to the kernel that stores scores
        k, v = _ungrouped(q, k, v)
    grouped = q.shape != k.shape
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def unfused(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    """Stores the scores."""
    grouped = q.unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    scores = torch.einsum("bqkgd,bskd->bkgqs", grouped, k)
    barred = torch.where(visible(batch.positions), 0, -torch.inf).to(q.dtype)
    weights = (scores + barred[:, None, None]).softmax(-1)
    return torch.einsum("bkgqs,bskd->bqkgd", weights, v).flatten(2).flatten(0, 1)
