"""Takes tokens to their experts and back.

A *row* is one token on its way through one expert. No row is dropped, and none is added as padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.nn import grouped
from trainer.nn.batch import Batch
from trainer.nn.grouped import Groups
from trainer.nn.unit import RankContext
from trainer.parallel.exchange import Splits


class _Order(NamedTuple):
    """Sorting puts row `sources[n]` at place n, and row n at `places[n]`."""

    sources: Tensor
    places: Tensor

    @classmethod
    def of(cls, keys: Tensor) -> "_Order":
        sources = keys.argsort(stable=True)
        numbers = torch.arange(len(keys), device=keys.device)
        return cls(sources, torch.empty_like(sources).scatter_(0, sources, numbers))


class _Route(NamedTuple):
    leaving: _Order  # by expert, and so by rank
    groups: Groups  # of this rank's experts
    sent: Splits = None
    received: Splits = None
    arriving: _Order | None = None  # from the order of the senders to that of the experts


def mix(
    context: RankContext,
    name: str,
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: int,
    compute: Callable[[Tensor, Groups], Tensor],
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
    *,
    padding: Tensor,
) -> Tensor:
    """Each token's weighted sum of its experts' results.

    `choices` and `weights` are (tokens, experts per token), and `compute` applies this rank's
    experts to their rows. `finish` gets the rows that have come back, with their experts' numbers.
    All ranks of an ep group must make the same calls in the same order, if need be with no token.

    Tokens that are `padding` go to the experts in turn. They reach no loss, and are so alike that
    they would crowd a few experts.
    """
    ep = context.ep
    padding = padding[:, None].expand_as(choices).flatten()
    turns = torch.arange(choices.numel(), device=choices.device) % experts
    choices = torch.where(padding, turns, choices.flatten())
    route = context.step.cache_for_recompute(
        partial(_route, context, name, choices, padding, experts)
    )
    rows = _Spread.apply(x, route.leaving) if len(x) else x
    if route.arriving:
        rows = _Reorder.apply(ep(rows, route.sent, route.received), *route.arriving)
    rows = compute(rows, route.groups)
    if route.arriving:
        rows = _Reorder.apply(rows, *reversed(route.arriving))
        rows = ep(rows, route.received, route.sent)
    if not len(x):
        return rows
    if finish:
        rows = finish(rows, choices[route.leaving.sources])
    return _Combine.apply(rows, weights.to(rows.dtype), route.leaving)


def _route(
    context: RankContext, name: str, choices: Tensor, padding: Tensor, experts: int
) -> _Route:
    """Also tally two counts for each of this rank's experts: all its rows, and the padding."""
    ep = context.ep
    tallied = torch.stack([torch.ones_like(choices), padding.long()])
    counts = choices.new_zeros(2, experts).scatter_add_(1, choices.expand(2, -1), tallied)
    if ep.size == 1:
        context.step.accumulate(name, counts)
        return _Route(_Order.of(choices), Groups(counts[0], ep.watch))
    own = experts // ep.size
    by_sender = ep.send(counts.T).T
    arrived = by_sender[0]
    own_counts = by_sender.reshape(2, ep.size, own).sum(1).contiguous()
    context.step.accumulate(name, own_counts)
    table = torch.stack([counts[0], arrived]).view(2, ep.size, own)
    numbers = grouped.read_counts(torch.cat([table.sum(2).flatten(), own_counts[0]]))
    sent = numbers[: ep.size]
    received = numbers[ep.size : -own]
    sizes = numbers[-own:]
    arriving = _Order.of(torch.repeat_interleave(arrived, output_size=sum(received)) % own)
    groups = Groups(own_counts[0], ep.watch, sizes)
    return _Route(_Order.of(choices), groups, sent, received, arriving)


def padding_of(context: RankContext, batch: Batch) -> Tensor:
    """Whether each of this rank's tokens only fills its sequence or its tree up."""
    return ~context.tp.own_tokens(batch.own((batch.whole or batch).unpadded))


def _sum_by_token(rows: Tensor, order: _Order, tokens: int, weights: Tensor | None) -> Tensor:
    """One kernel gathers, weighs and adds, in fp32 and in a fixed order."""
    places = order.places.view(tokens, -1)
    return F.embedding_bag(places, rows.detach(), mode="sum", per_sample_weights=weights)


def _copy_to_rows(x: Tensor, order: _Order) -> Tensor:
    return x.index_select(0, order.sources // (len(order.sources) // len(x)))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: _Order) -> Tensor:
        ctx.call = order, len(x)
        return _copy_to_rows(x, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        order, tokens = ctx.call
        return _sum_by_token(grad, order, tokens, None), None


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.places), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: _Order) -> Tensor:
        ctx.order = order
        ctx.save_for_backward(rows, weights)
        return _sum_by_token(rows, order, len(weights), weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weights) = ctx.saved_tensors
        order = ctx.order
        spread = _copy_to_rows(grad, order)
        grad_weights = torch.linalg.vecdot(spread, rows)[order.places].view_as(weights)
        return spread.mul_(weights.flatten()[order.sources, None]), grad_weights, None
