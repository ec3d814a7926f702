"""Applies the run's loss in a head, which works through its tokens in pieces."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.losses.loss import Loss, Targets
from trainer.nn.batch import Batch
from trainer.nn.unit import RankContext

ALL = slice(None)

# Both are given a run of tokens and their labels' log-probabilities, which are (tokens, 1).
Report = Callable[[slice, Tensor], None]
Weigh = Callable[[slice, Tensor], Tensor]
# A head's pass over its logits, which reports each token once. If it can weigh the tokens, it adds
# its parameters' gradients and returns the gradient of its (tokens, features) input.
HeadPass = Callable[[Report, Weigh | None], Tensor]


def apply_loss(
    context: RankContext, batch: Batch, head_pass: HeadPass, has_trained_params: bool
) -> tuple[Tensor, Tensor]:
    """Return the microbatch's summed loss, and outside `no_grad` the gradient of the input."""
    loss = context.step.loss
    if loss.weight_depends_on == "example":
        return _apply_by_example(context, batch, head_pass, has_trained_params)
    targets = batch.targets()
    sums = []

    def report(piece: slice, logprobs: Tensor) -> None:
        sums.append(_reported_sum(context, logprobs, targets.run(piece)))

    def weigh(piece: slice, logprobs: Tensor) -> Tensor:
        return _weights(loss, logprobs, targets.run(piece))

    grad = head_pass(report, weigh if torch.is_grad_enabled() else None)
    return torch.stack(sums).sum(), grad


def _apply_by_example(
    context: RankContext, batch: Batch, head_pass: HeadPass, has_trained_params: bool
) -> tuple[Tensor, Tensor]:
    """The weights are known only after a whole pass. The input's gradient can take them up then,
    but a parameter's is a sum over the tokens, and so needs the logits a second time."""
    learns = torch.is_grad_enabled()
    cp = context.cp
    whole = batch.whole or batch
    targets = whole.targets()
    own = torch.empty_like(batch.labels, dtype=torch.float32)
    needs_one_pass = learns and not has_trained_params
    grad = head_pass(own.view(-1, 1).__setitem__, _ones if needs_one_pass else None)
    # A document may span cp's ranks, so each of them gets all the log-probabilities.
    logprobs = torch.cat(cp.send(own.repeat(cp.size, 1)).chunk(cp.size), 1).view(-1, 1)
    total = own.new_zeros(()) if cp.rank else _reported_sum(context, logprobs, targets)
    if not learns:
        return total, grad
    weights = _weights(context.step.loss, logprobs, targets)
    weights = batch.own(weights.view(*whole.labels.shape, 1))
    if needs_one_pass:
        return total, grad.mul_(weights)
    return total, head_pass(lambda *_: None, lambda piece, _: weights[piece])


def _ones(piece: slice, logprobs: Tensor) -> Tensor:
    return torch.ones_like(logprobs)


def _reported_sum(context: RankContext, logprobs: Tensor, targets: Targets) -> Tensor:
    """It writes zeros over the log-probabilities of the tokens that are not supervised."""
    step = context.step
    masked = logprobs.view(-1).mul_(targets.supervised)
    for name, value in step.loss.metrics(masked, targets).items():
        step.accumulate(name, value)
    return step.loss.sum(masked, targets)


def _weights(loss: Loss, logprobs: Tensor, targets: Targets) -> Tensor:
    supervised = targets.supervised[:, None]
    if loss.weight_depends_on == "nothing":
        return supervised
    with torch.enable_grad():
        leaf = logprobs.detach().requires_grad_()
        (grad,) = torch.autograd.grad(loss.sum((leaf * supervised).view(-1), targets), leaf)
    return -grad
