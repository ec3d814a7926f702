"""Takes tokens to their experts and back, and tallies what balancing them needs.

A *row* is one token on its way through one expert. No row is dropped, and none is added as padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn import grouped
from trainer.nn.batch import Batch, to_device
from trainer.nn.grouped import Groups
from trainer.nn.unit import RankContext
from trainer.parallel.exchange import Splits

ROUTER_LOSS = "router_loss"  # the name of its tally; the others are named after their units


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


def load_name(bias: str) -> str:
    """The name of the tally by which a routing bias moves."""
    return f"load.{bias}"


def add_load(context: RankContext, batch: Batch, bias: str, choices: Tensor, experts: int) -> None:
    """Tally how many tokens choose each expert. A shared token counts in each of its documents."""
    if batch.tree is None:
        weights = (~padding_of(context, batch)).long()
    else:
        first, end = _own_ranges(context, batch)
        weights = end - first
    weights = weights[:, None].expand_as(choices).flatten()
    load = weights.new_zeros(experts).scatter_add_(0, choices.flatten(), weights)
    context.step.accumulate(load_name(bias), load)


def add_router_loss(context: RankContext, batch: Batch, probs: Tensor, choices: Tensor) -> None:
    """Add E times the sum over experts of their frequency and mean probability.

    That is one term for each sequence, or for each document of a tree. Both tensors have a row for
    each of this rank's tokens. The loss is linear in the probabilities, so the ranks that share a
    microbatch need to share only their counts.
    """
    step = context.step
    factors_of = _sequence_factors if batch.tree is None else _document_factors
    factors = factors_of(context, batch, choices, probs.shape[1])
    loss = ((probs if step.router_scale else probs.detach()) * factors).sum()
    step.accumulate(ROUTER_LOSS, loss)
    if step.router_scale:
        step.add_loss(loss * step.router_scale)


def _sequence_factors(context: RankContext, batch: Batch, choices: Tensor, experts: int) -> Tensor:
    unpadded = (batch.whole or batch).unpadded
    sequences = torch.arange(len(unpadded), device=choices.device)[:, None].expand_as(unpadded)
    counted, sequence = (context.tp.own_tokens(batch.own(t)) for t in (unpadded, sequences))

    def count() -> Tensor:
        places = sequence[:, None] * experts + choices
        ones = counted[:, None].expand_as(choices)
        counts = choices.new_zeros(len(unpadded) * experts)
        counts.scatter_add_(0, places.flatten(), ones.flatten().long())
        _sum_over_microbatch(context, counts)
        return counts.view(-1, experts) * experts / unpadded.sum(1, True).clamp(min=1).square()

    return context.step.cache_for_recompute(count)[sequence] * counted[:, None]


def _document_factors(context: RankContext, batch: Batch, choices: Tensor, experts: int) -> Tensor:
    """A token's factors are the sum of its documents', which are neighbours.

    So a choice is counted where its range of documents begins and taken back where that ends, and
    a token's factors are the difference of two running sums. A rounding token's range is empty.
    """
    assert batch.tree is not None
    places = batch.tree.documents + 1
    first, end = _own_ranges(context, batch)

    def running_sums() -> Tensor:
        changes = choices.new_zeros(places * experts)
        ones = torch.ones_like(choices).flatten()
        for edge, change in (first, ones), (end, -ones):
            changes.scatter_add_(0, (edge[:, None] * experts + choices).flatten(), change)
        _sum_over_microbatch(context, changes)
        counts = changes.view(places, experts).cumsum(0).double()
        lengths = counts.sum(1, keepdim=True) / choices.shape[1]
        factors = counts * experts / lengths.clamp(min=1).square()
        # In fp32, the factors of short documents would swallow those of long ones.
        return factors.cumsum(0) - factors

    sums = context.step.cache_for_recompute(running_sums)
    return sums[end].sub_(sums[first]).float()


def _own_ranges(context: RankContext, batch: Batch) -> list[Tensor]:
    """For each of this rank's tokens, its first document and the one after its last."""
    return [context.tp.own_tokens(batch.own(edge)) for edge in batch.derived(_document_ranges)]


def _document_ranges(tree: TokenTree, device: torch.device) -> Tensor:
    return to_device(tree.document_ranges[:, None], device)


def _sum_over_microbatch(context: RankContext, counts: Tensor) -> None:
    for use, group in ("tp", context.tp.group), ("cp", context.cp.group):
        if group is not None:
            with context.step.watch.aside("tp" if use == "tp" else "cp"):
                dist.all_reduce(counts, group=group)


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
