"""What evens out the experts' load: the router's loss, and the tallies that move routing biases.

The loss has a *term* for each row of text, or for each document of a tree. A term is computed in
the microbatch where it ends, and the trunks that it passes through lend their shares of it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn.batch import Batch, to_device
from trainer.nn.mixture import padding_of
from trainer.nn.unit import RankContext

ROUTER_LOSS = "router_loss"  # the name of its tally


class _Terms(NamedTuple):
    """Those that a tree's tokens belong to."""

    first: int  # its index among those of the trees that may borrow from each other
    ended: int  # so many end in this tree
    total: int  # and the others go on

    @classmethod
    def of(cls, tree: TokenTree) -> "_Terms":
        if tree.is_row_slice:
            return cls(0, int(not tree.lends), 1)
        return cls(tree.first_document, tree.ended, tree.documents)


def router_terms(batch: Batch) -> int:
    """Count the microbatch's terms, each only once in a step. A row with no target has none."""
    if (tree := batch.tree) is None:
        return sum(map(bool, batch.supervised))
    if tree.is_row_slice:
        return int(bool(tree.documents) and not tree.ancestors)
    return tree.ended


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


def add_router_loss(
    context: RankContext, name: str, batch: Batch, probs: Tensor, choices: Tensor
) -> None:
    """Add the terms, each E times the sum over experts of their frequency and mean probability.

    Both tensors have a row for each of this rank's tokens. The loss is linear in the probabilities,
    so the ranks that share a microbatch need to share only their counts.
    """
    if batch.kept is not None:  # generation has no loss
        return
    step = context.step
    probs = probs if step.router_scale else probs.detach()
    if batch.tree is None:
        loss = (probs * _sequence_factors(context, batch, choices, probs.shape[1])).sum()
    else:
        loss = _tree_loss(context, (name, ROUTER_LOSS), batch, probs, choices)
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


def _tree_loss(
    context: RankContext, name: Hashable, batch: Batch, probs: Tensor, choices: Tensor
) -> Tensor:
    """A token's factors are the sum of its terms', which are neighbours.

    So a choice is counted where its range of terms begins and taken back where that ends, and a
    token's factors are the difference of two running sums. A rounding token's range is empty.
    """
    tree = batch.tree
    assert tree is not None
    step = context.step
    terms = _Terms.of(tree)
    experts = probs.shape[1]
    first, end = _own_ranges(context, batch)

    def count() -> Tensor:
        changes = choices.new_zeros((terms.total + 1) * experts)
        ones = torch.ones_like(choices).flatten()
        for edge, change in (first, ones), (end, -ones):
            changes.scatter_add_(0, (edge[:, None] * experts + choices).flatten(), change)
        _sum_over_microbatch(context, changes)
        return changes.view(-1, experts).cumsum(0)

    own_counts = step.cache_for_recompute(count)
    if tree.lends:
        distinct, places = batch.derived(_continued_terms)
        members = (first <= distinct[:, None]) & (distinct[:, None] < end)
        continued = own_counts[terms.ended : terms.total]
        step.lend(batch, name, continued, (members.float() @ probs)[places])
    counts = own_counts.double()
    counts[terms.ended :] = 0
    borrowed_sums = []
    for ancestor, lent in zip(tree.ancestors, step.borrow(batch, name, probs), strict=True):
        theirs = _Terms.of(ancestor.tree)
        skipped = terms.first - theirs.first - theirs.ended
        their_counts, their_sums = (each[skipped : skipped + terms.ended] for each in lent)
        counts[: len(their_counts)] += their_counts
        borrowed_sums.append(their_sums)
    lengths = counts.sum(1, keepdim=True) / choices.shape[1]
    factors = counts * experts / lengths.clamp(min=1).square()
    # In fp32, the factors of short documents would swallow those of long ones.
    running = factors.cumsum(0) - factors
    loss = (probs * running[end].sub_(running[first]).float()).sum()
    for sums in borrowed_sums:
        loss = loss + (sums * factors[: len(sums)].float()).sum()
    return loss


def _continued_terms(tree: TokenTree, device: torch.device) -> tuple[Tensor, Tensor]:
    """Terms that leave a trunk at one depth have the same tokens in it. Return one term for each
    such depth, and for each continued term the place of its depth among those."""
    terms = _Terms.of(tree)
    exits = np.zeros(1) if tree.is_row_slice else tree.lengths[terms.ended :]
    _, distinct, places = np.unique(exits, return_index=True, return_inverse=True)
    return to_device(distinct + terms.ended, device), to_device(places, device)


def _own_ranges(context: RankContext, batch: Batch) -> list[Tensor]:
    """For each of this rank's tokens, its first term and the one after its last."""
    return [context.tp.own_tokens(batch.own(edge)) for edge in batch.derived(_term_ranges)]


def _term_ranges(tree: TokenTree, device: torch.device) -> Tensor:
    ranges = tree.document_ranges
    if tree.is_row_slice:
        ranges = np.stack([np.zeros_like(ranges[0]), np.minimum(ranges[1], 1)])
    return to_device(ranges[:, None], device)


def _sum_over_microbatch(context: RankContext, counts: Tensor) -> None:
    for use, group in ("tp", context.tp.group), ("cp", context.cp.group):
        if group is not None:
            with context.step.watch.aside("tp" if use == "tp" else "cp"):
                dist.all_reduce(counts, group=group)
