"""Applies the run's loss in a head, which works through its tokens in pieces.

A *row* is a token that the head computes. Of a tree, those are only the trained tokens.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.losses.loss import ACCURACY, TEACHER_IDS, Z_LOSS, Loss, Targets, sums_by
from trainer.nn.batch import Batch, to_device
from trainer.nn.scoring import ROW_MULTIPLE
from trainer.nn.unit import RankContext

ALL = slice(None)
METRICS = "loss/"  # how the names of the loss's metrics begin among a step's sums


class Scores(NamedTuple):
    """What a head finds for a run of rows, in fp32."""

    logprobs: Tensor  # of the labels, in their shape
    logsumexp: Tensor  # (rows, 1)
    is_correct: Tensor | None = None  # whether the first label is likelier than any other token


def best_other(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's largest logit but that of its first label, which may lie outside them.

    Ties then count as wrong, whatever the order and the division of the vocabulary.
    """
    columns = labels[:, :1].clamp(0, logits.shape[1] - 1)
    own = logits.gather(1, columns)
    logits.scatter_(1, columns, own.masked_fill(columns == labels[:, :1], -math.inf))
    best = logits.amax(1, True)
    logits.scatter_(1, columns, own)
    return best


class Weights(NamedTuple):
    """The logits' gradient is `token * (softmax_factor * softmax - one_hot(label))`.

    Those two are (rows, 1). A row's k labels divide its one-hot value by their `label_shares`.
    """

    token: Tensor
    softmax_factor: Tensor | None = None  # None stands for 1
    label_shares: Tensor | None = None  # (rows, k)


Report = Callable[[slice, Scores], None]
Weigh = Callable[[slice, Scores], Weights]
# A head's pass over the logits of its (rows, features) input, given (rows, k) labels that may be
# negative. It reports each row once. If it can weigh the rows, it adds its parameters' gradients
# and returns that of its input.
HeadPass = Callable[[Tensor, Tensor, Report, Weigh | None], Tensor]
_BoundPass = Callable[[Report, Weigh | None], Tensor]


class _Piece(NamedTuple):
    """The targets of a run of rows."""

    targets: Targets
    counts: Tensor  # for each row, how many documents train it
    target_rows: Tensor | None = None  # None where each row is one entry of `targets`

    def per_target(self, values: Tensor) -> Tensor:
        values = values.squeeze(1)  # unless a row has several labels
        if self.target_rows is None:
            return values * self.targets.supervised
        return values.index_select(0, self.target_rows)

    def per_row(self, values: Tensor, rows: int) -> Tensor:
        """Sum the targets' values over each row."""
        if self.target_rows is None:
            return values * self.targets.supervised
        return sums_by(self.target_rows, values, rows)


class _Rows(NamedTuple):
    whole: _Piece
    tokens: Tensor | None = None  # each row's index among this rank's tokens; None for all of them
    edges: np.ndarray | None = None  # row n has the targets from edges[n] up to edges[n + 1]

    def piece(self, rows: slice) -> _Piece:
        targets, counts, target_rows = self.whole
        if target_rows is None or self.edges is None:
            return _Piece(targets.run(rows), counts[rows])
        start, stop, _ = rows.indices(len(counts))
        own = slice(int(self.edges[start]), int(self.edges[stop]))
        return _Piece(targets.run(own), counts[rows], target_rows[own] - start)

    def take(self, values: Tensor) -> Tensor:
        return values if self.tokens is None else values.index_select(0, self.tokens)

    def spread(self, values: Tensor, tokens: int) -> Tensor:
        """The reverse of `take`, with zeros for the other tokens."""
        if self.tokens is None:
            return values
        return values.new_zeros(tokens, values.shape[1]).index_copy_(0, self.tokens, values)


def _trained_rows(
    tree: TokenTree, device: torch.device, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor, np.ndarray]:
    """The trained tokens in a run of the tree, and then others that round their number up."""
    weights = tree.weights[start:stop]
    size = -(-max(1, int(np.count_nonzero(weights))) // ROW_MULTIPLE) * ROW_MULTIPLE
    tokens = np.argsort(weights == 0, kind="stable")[:size]
    counts = weights[tokens]
    return (
        to_device(tokens, device),
        to_device(counts.astype(np.float32), device),
        to_device(np.repeat(np.arange(len(tokens)), counts), device),
        np.append(0, np.cumsum(counts)),
    )


def _target_nodes(tree: TokenTree, device: torch.device) -> Tensor:
    return to_device(tree.targets.nodes, device)


def _rows_of(batch: Batch) -> _Rows:
    targets = batch.targets()
    if batch.tree is None:
        return _Rows(_Piece(targets, targets.supervised))
    stop = batch.start + batch.tokens.numel()
    tokens, counts, target_rows, edges = batch.derived(_trained_rows, batch.start, stop)
    first = int(batch.tree.weights[: batch.start].sum())
    own = targets.run(slice(first, first + len(target_rows)))
    return _Rows(_Piece(own, counts, target_rows), tokens, edges)


def _first_targets(tree: TokenTree, device: torch.device, start: int, stop: int) -> Tensor:
    """For each row, the index of its first target in that run of the tree."""
    edges = _trained_rows(tree, torch.device("cpu"), start, stop)[-1]
    return to_device(np.minimum(edges[:-1], edges[-1] - 1), device)


def _labels(loss: Loss, batch: Batch, rows: _Rows) -> Tensor:
    """Each row's next token, or the teacher's top k."""
    targets = rows.whole.targets
    if loss.reference != "teacher" or not len(targets.supervised):
        return rows.take(batch.labels.reshape(-1, 1))
    firsts = batch.derived(_first_targets, batch.start, batch.start + batch.tokens.numel())
    return targets.columns[TEACHER_IDS].index_select(0, firsts).long()


def head_loss(
    context: RankContext, batch: Batch, x: Tensor, head_pass: HeadPass, has_trained_params: bool
) -> tuple[Tensor, Tensor]:
    """Return the microbatch's summed loss, and outside `no_grad` the gradient of `x`.

    `x` is (tokens, features), and needs no gradient of its own.
    """
    rows = _rows_of(batch)
    bound = partial(head_pass, rows.take(x), _labels(context.step.loss, batch, rows))
    if context.step.loss.weight_depends_on == "example":
        total, grad = _apply_by_example(context, batch, rows, bound, has_trained_params)
    else:
        total, grad = _apply_by_token(context, rows, bound)
    del bound
    return total, rows.spread(grad, len(x))


def _apply_by_token(
    context: RankContext, rows: _Rows, head_pass: _BoundPass
) -> tuple[Tensor, Tensor]:
    loss = context.step.loss
    sums = []

    def report(run: slice, scores: Scores) -> None:
        piece = rows.piece(run)
        total, metrics = _sum_with_metrics(loss, piece.per_target(scores.logprobs), piece.targets)
        if loss.z_weight:
            metrics[Z_LOSS] = piece.per_target(scores.logsumexp).square().sum()
        if loss.counts_correct and scores.is_correct is not None:
            metrics[ACCURACY] = (scores.is_correct[:, 0] * piece.counts).sum()
        sums.append(total.float())
        _accumulate(context, metrics)

    def weigh(run: slice, scores: Scores) -> Weights:
        factor = 1 + 2 * loss.z_weight * scores.logsumexp if loss.z_weight else None
        weights = _weights(loss, scores.logprobs, rows.piece(run))
        if weights.shape[1] == 1:
            return Weights(weights, factor)
        total = weights.sum(1, True)
        return Weights(total, factor, weights / total.where(total != 0, 1))

    grad = head_pass(report, weigh if torch.is_grad_enabled() else None)
    return torch.stack(sums).sum(), grad


def _apply_by_example(
    context: RankContext, batch: Batch, rows: _Rows, head_pass: _BoundPass, has_trained_params: bool
) -> tuple[Tensor, Tensor]:
    """The weights are known only after a whole pass. The input's gradient can take them up then,
    but a parameter's is a sum over the tokens, and so needs the logits a second time."""
    learns = torch.is_grad_enabled()
    cp = context.cp
    whole = batch.whole or batch
    found = torch.empty_like(rows.whole.counts[:, None], dtype=torch.float32)

    def report(run: slice, scores: Scores) -> None:
        found[run] = scores.logprobs

    needs_one_pass = learns and not has_trained_params
    grad = head_pass(report, _ones if needs_one_pass else None)
    # A document may span cp's ranks, so each of them gets all the log-probabilities.
    own = rows.spread(found, batch.labels.numel()).view_as(batch.labels)
    logprobs = torch.cat(cp.send(own.repeat(cp.size, 1)).chunk(cp.size), 1).view(-1, 1)
    targets = whole.targets()
    target_tokens = None if whole.tree is None else whole.derived(_target_nodes)
    piece = _Piece(targets, targets.supervised, target_tokens)
    leaf = piece.per_target(logprobs).requires_grad_(learns)
    summed, metrics = _sum_with_metrics(context.step.loss, leaf, targets)
    total = own.new_zeros(()) if cp.rank else summed.detach().float()
    _accumulate(context, {} if cp.rank else metrics)
    if not learns:
        return total, grad
    weights = piece.per_row(-torch.autograd.grad(summed, leaf)[0], len(logprobs))
    weights = rows.take(batch.own(weights.view(*whole.labels.shape, 1)))
    if needs_one_pass:
        return total, grad.mul_(weights)
    return total, head_pass(lambda *_: None, lambda run, _: Weights(weights[run]))


def _ones(run: slice, scores: Scores) -> Weights:
    return Weights(torch.ones_like(scores.logprobs))


def _sum_with_metrics(
    loss: Loss, logprobs: Tensor, targets: Targets
) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss is never called without a target."""
    return loss.sum_with_metrics(logprobs, targets) if len(logprobs) else (logprobs.sum(), {})


def _accumulate(context: RankContext, metrics: dict[str, Tensor]) -> None:
    for name, value in metrics.items():
        context.step.accumulate(METRICS + name, value.float())


def _weights(loss: Loss, logprobs: Tensor, piece: _Piece) -> Tensor:
    if loss.weight_depends_on == "nothing":
        return piece.counts[:, None]
    leaf = piece.per_target(logprobs.detach()).requires_grad_()
    if not len(leaf):
        return torch.zeros_like(logprobs)
    with torch.enable_grad():
        (grad,) = torch.autograd.grad(loss.sum(leaf, piece.targets), leaf)
    return piece.per_row(-grad, len(logprobs)).view_as(logprobs)
