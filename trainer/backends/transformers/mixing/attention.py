"""Offers Stagewise's attention kernels to the library, so that packed documents need no mask."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.masking_utils import eager_mask, find_packed_sequence_indices, sdpa_mask

from trainer.backends.transformers.mixing.running import RUNNING
from trainer.models.blocks.library import Attended
from trainer.nn.attention.decoding import over_kept_keys
from trainer.nn.attention.kernels import fused
from trainer.nn.attention.keys import exchange_past
from trainer.nn.attention.paths import visible
from trainer.nn.batch import Batch

NAME = "stagewise"
CURRENT: ContextVar[Batch] = ContextVar("the batch of the running forward")
TRACED: ContextVar[list[Attended]] = ContextVar("the kernel's calls, while a unit is traced")

_HARMLESS = ("position_ids", "cache_position", "position_embeddings")


class _Visible(NamedTuple):
    """Takes a mask's place. A model that computes with its mask fails on it, and gets another."""

    batch: Batch
    window: int | None


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    for name, own in (("sdpa", sdpa_mask), ("eager", eager_mask)):
        AttentionMaskInterface.register(name, partial(_dense_mask, own))
    vars(masking_utils)["find_packed_sequence_indices"] = _document_numbers


def _document_numbers(position_ids: Tensor) -> Tensor | None:
    """The library would ask the device whether a row has several documents. The batch knows."""
    batch = CURRENT.get(None)
    if batch is None:
        return find_packed_sequence_indices(position_ids)
    if batch.documents is None:
        return None
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(1)


def _dense_mask(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The library's own kernels get a tree's paths as their mask. Any other call is unchanged."""
    batch = CURRENT.get(None)
    if batch is None or not batch.shares:
        return own(*args, **options)
    if options.get("use_vmap"):
        raise NotImplementedError("The model adds a rule of its own to the mask.")
    if batch.tree and batch.tree.past:
        raise NotImplementedError("The library's kernels get no borrowed keys.")
    seen = visible(batch, options.get("local_size"))
    options["mask_function"] = lambda sequence, head, query, key: seen[query, key]
    options["allow_is_causal_skip"] = False
    return own(*args, **options)


def _mask(local_size: int | None = None, use_vmap: bool = False, **others: Any) -> Any:
    if use_vmap:
        raise NotImplementedError("The model adds a rule of its own to the mask.")
    return _Visible(CURRENT.get(), local_size)


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: _Visible,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The inputs are (sequences, heads, seq_len, head_dim), and the result has heads third.

    `s_aux` is the library's name for the sinks.
    """
    batch, window = attention_mask
    for name, value in options.items():
        used = isinstance(value, Tensor) or (isinstance(value, float) and value)
        if used and name not in _HARMLESS:
            raise NotImplementedError(f"The kernel has no {name}.")
    if (window or None) != (sliding_window or None):
        raise NotImplementedError("The mask has a limit that is not the layer's sliding window.")
    size = q.shape[-1]
    value_size = v.shape[-1]
    TRACED.get([]).append(Attended(q.shape[1], k.shape[1], size, window, s_aux is not None))
    if scaling is not None and abs((factor := scaling * size**0.5) - 1) > 1e-9:
        q = q * factor
    if value_size < size:
        v = F.pad(v, (0, size - value_size))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    running = RUNNING.get()
    key = next(running.names)
    if batch.kept is not None:
        runs = [over_kept_keys(key, q, k, v, batch, window, s_aux)]
    else:
        runs = fused(q, k, v, batch, window, exchange_past(running.step, batch, key, k, v), s_aux)
    joined = runs[0] if len(runs) == 1 else torch.cat(runs)
    return joined.view(*batch.tokens.shape, -1, size)[..., :value_size].contiguous(), None
