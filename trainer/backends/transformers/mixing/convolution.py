"""A short causal convolution over all of a microbatch's chains, in one call of the library.

The chains are laid end to end, each after its *tail*: the last inputs of the path before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.backends.transformers.mixing.chains import Chains, chain_lengths, spread, take
from trainer.backends.transformers.mixing.running import Running
from trainer.data.tree.microbatch import TokenTree
from trainer.nn.batch import to_device


class _Tails(NamedTuple):
    """Tails are picked from a row of zeros, the ancestors' tails and a few own tokens, in turn."""

    tokens: Tensor  # those few
    before_chains: Tensor
    slots: Tensor  # where those go
    of_exits: Tensor


class _Layout(NamedTuple):
    length: int
    slots: Tensor  # of the tokens
    tails: _Tails | None  # None where all are zeros, and none is lent


def _layout(
    tree: TokenTree | None, device: torch.device, lengths: tuple[int, ...], reach: int
) -> _Layout:
    chains = Chains.of(tree, lengths)
    starts = chains.edges[:-1]
    gaps = reach * np.arange(1, len(lengths) + 1)
    slots = np.arange(chains.edges[-1]) + np.repeat(gaps, lengths)
    length = int(slots[-1]) + 1
    if (chains.parents == -1).all() and not (tree and tree.lends):
        return _Layout(length, to_device(slots, device), None)
    first_own = 1 + chains.borrowed * reach
    parents = np.where(
        chains.parents < 0, (-1 - chains.parents) * reach, chains.parents + first_own
    )
    previous = np.maximum(np.arange(first_own + len(slots)) - 1, 0)
    previous[first_own + starts] = parents
    columns = [np.append(parents, first_own + chains.exits)]
    while len(columns) < reach:
        columns.insert(0, previous[columns[0]])
    tails = np.stack(columns, 1)
    is_own = tails >= first_own
    tokens, numbers = np.unique(tails[is_own] - first_own, return_inverse=True)
    tails[is_own] = first_own + numbers
    tail_slots = slots[starts, None] + np.arange(-reach, 0)
    indices = tokens, tails[: len(starts)], tail_slots, tails[len(starts) :]
    on_device = (to_device(each.ravel(), device) for each in indices)
    return _Layout(length, to_device(slots, device), _Tails(*on_device))


def convolve(
    running: Running,
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    *args: Any,
    **options: Any,
) -> Tensor:
    """Takes the place of `causal_conv1d_fn`, whose `x` is (sequences, channels, seq_len)."""
    step = running.step
    batch = running.batch
    sequences, channels, seq_len = x.shape
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    running.mixed.append("convolution")
    if batch.documents is None or not reach:
        return function(x, weight, *args, **options)
    layout = batch.derived(_layout, chain_lengths(batch), reach)
    rows = x.transpose(1, 2).reshape(-1, channels)
    laid = spread(rows, layout.slots, layout.length)
    name = next(running.names)
    if tails := layout.tails:
        borrowed = [lent for (lent,) in step.borrow(batch, name, x)]
        own = rows.index_select(0, tails.tokens).float()  # many chains may add to their gradients
        known = torch.cat([own.new_zeros(1, channels), *borrowed, own])
        step.lend(batch, name, take(known, tails.of_exits))
        laid.index_put_((tails.slots,), take(known, tails.before_chains).to(x.dtype))
    y = function(laid.T[None], weight, *args, **options)
    rows = y.squeeze(0).T.contiguous().index_select(0, layout.slots)
    return rows.view(sequences, seq_len, channels).transpose(1, 2)
