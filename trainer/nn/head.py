"""The head's matrix and the loss together, never holding all the logits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.models.blocks.vocabulary import HeadBlock
from trainer.nn import fused, matmul
from trainer.nn.batch import Batch
from trainer.nn.gradients import rows_of
from trainer.nn.linear import Linear
from trainer.nn.loss import ALL, Report, Scores, Weigh, best_other, head_loss
from trainer.nn.residual import StreamUnit

_ALIGNED_ROWS = 8  # with any other number of logits, a GPU's products miss its tensor cores


class Head(StreamUnit):
    """Both gradients are finished in the forward, so they cannot follow a later scaling of the
    loss. The loss therefore goes straight to the step, and only its value is returned."""

    block: HeadBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tp = self.context.tp
        normed = self.norm(x)
        whole = tp.all_tokens(normed.detach())
        piece = self._piece(batch.tokens.numel())
        if scoring := self.context.scoring:
            return scoring.add(batch, whole, piece, self._logits)
        loss, grad = head_loss(
            self.context,
            batch,
            whole,
            partial(self._pass, piece),
            has_trained_params=self.own["weight"].requires_grad,
        )
        if torch.is_grad_enabled():
            self.context.step.add_loss(_KnownGradient.apply(normed, loss, tp.sum(grad)))
        return loss

    def _piece(self, tokens: int) -> int:
        return self.block.piece(tokens, self.context.tp.size, self.context.device.type == "cuda")

    def _logits(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        return ((first, linear.forward(x)) for first, linear in self._tables())

    @torch.no_grad()
    def _pass(
        self, largest_piece: int, x: Tensor, labels: Tensor, report: Report, weigh: Weigh | None
    ) -> Tensor:
        """The gradient is this rank's share of the sum over tp."""
        tp = self.context.tp
        tables = list(self._tables())
        softmax = _cpu_softmax if x.is_cpu else _eager_softmax
        product: Callable[[Tensor, Tensor], Tensor] = matmul.logits_product
        if self.context.compiled:  # the fused kernels are faster with a token's logits in one row
            softmax = _fused_softmax
            product = matmul.forward_product
        logprobs = x.new_empty(labels.shape, dtype=torch.float32)
        is_correct = x.new_empty(len(x), 1, dtype=torch.bool)
        scores = Scores(logprobs, logprobs.new_empty(len(x), 1), is_correct)
        grad = torch.empty_like(x)
        size = min(largest_piece, self._piece(len(x)))
        for start in range(0, len(x), size):
            piece = slice(start, start + size)
            runs = [softmax(product(x[piece], t.matrix()), labels[piece] - at) for at, t in tables]
            logsumexp, other, label_logits = runs[0][:3]
            logprobs[piece] = runs[0].logprobs
            if tp.size > 1 or len(runs) > 1:
                own = _merged(torch.stack([torch.cat(run[:3], 1) for run in runs]))
                logsumexp, other, label_logits = _merged(tp.concatenate(torch.cat(own, 1)[None]))
                logprobs[piece] = label_logits - logsumexp
            scores.logsumexp[piece] = logsumexp
            is_correct[piece] = label_logits[:, :1] > other
            if weigh:
                weights, factor, shares = weigh(piece, Scores(logprobs[piece], logsumexp))
                for n, (_, linear) in enumerate(tables):
                    grad_logits = runs.pop(0).grad_logits(logsumexp, factor, shares)
                    grad[piece] = linear.input_gradient(grad_logits, grad[piece] if n else None)
                    if linear.trained:
                        linear.add_gradients(grad_logits, (x[piece] * weights).to(x.dtype))
                    del grad_logits
                grad[piece].mul_(weights)
            del runs
        report(ALL, scores)
        return grad

    def _tables(self) -> Iterator[tuple[int, Linear]]:
        """This rank's runs of the vocabulary, each with its first token."""
        table = self.own["weight"]
        tp = self.context.tp
        first = self.block.table.shard(tp.size, tp.rank).start
        odd = len(table) % _ALIGNED_ROWS
        if table.is_cuda and 0 < odd < len(table):
            yield first, Linear(rows_of(table, 0, even := len(table) - odd))
            yield first + even, Linear(rows_of(table, even, len(table)))
        else:
            yield first, Linear(table)


def _merged(runs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first three fields of `_Softmax` for several runs together, given theirs side by side."""
    return runs[..., :1].logsumexp(0), runs[..., 1:2].amax(0), runs[..., 2:].sum(0)


class _Softmax(NamedTuple):
    """Over one run of the vocabulary. The tensors have a row for each token."""

    logsumexp: Tensor
    other: Tensor  # the largest logit but that of the first label
    label_logits: Tensor  # 0 where the label lies in another run
    logprobs: Tensor  # of the labels, if this run is the whole vocabulary
    # For a weight of 1, given the logsumexp of all runs, and the rest of `Weights`.
    grad_logits: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def _eager_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    """The probabilities are written over the logits."""
    dtype = logits.dtype
    rows = labels.clamp(0, logits.shape[1] - 1)
    other = best_other(logits, labels).float()
    logits = logits.float()
    chosen = logits.gather(1, rows)
    here = (rows == labels).float()
    logprobs = torch.log_softmax(logits, 1, out=logits).gather(1, rows)
    logsumexp = chosen[:, :1] - logprobs[:, :1]  # any column gives it

    def grad_logits(overall: Tensor, factor: Tensor | None, shares: Tensor | None) -> Tensor:
        probs = (logits if overall is logsumexp else logits.add_(logsumexp - overall)).exp_()
        if factor is not None:
            probs.mul_(factor)
        return probs.scatter_add_(1, rows, -here if shares is None else -here * shares).to(dtype)

    return _Softmax(logsumexp, other, chosen * here, logprobs, grad_logits)


def _cpu_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    """Softmax for CPUs: more passes, but one `exp` for each logit."""
    dtype = logits.dtype
    rows = labels.clamp(0, logits.shape[1] - 1)
    logits = logits.float()
    chosen = logits.gather(1, rows)
    here = (rows == labels).float()
    other = best_other(logits, labels)
    largest = other.maximum(chosen[:, :1])
    sums = logits.sub_(largest).exp_().sum(1, True)
    logsumexp = largest + sums.log()

    def grad_logits(overall: Tensor, factor: Tensor | None, shares: Tensor | None) -> Tensor:
        scale = (logsumexp - overall).exp_().div_(sums)
        probs = logits.mul_(scale if factor is None else scale.mul_(factor))
        return probs.scatter_add_(1, rows, -here if shares is None else -here * shares).to(dtype)

    return _Softmax(logsumexp, other, chosen * here, chosen - largest - sums.log(), grad_logits)


def _fused_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    """The kernels take one label. Several are few beside the logits, and are taken eagerly."""
    first = labels[:, :1].contiguous()
    logsumexp, other, label_logits = fused.softmax_totals(logits, first)
    if labels.shape[1] > 1:
        rows = labels.clamp(0, logits.shape[1] - 1)
        here = rows == labels
        label_logits = logits.gather(1, rows).float() * here

    def grad_logits(overall: Tensor, factor: Tensor | None, shares: Tensor | None) -> Tensor:
        grad = fused.softmax_gradient(logits, first, overall, factor)
        if shares is None:
            return grad
        # A probability is near its share, so their difference is taken before it is rounded.
        probs = (label_logits - overall).exp_()
        exact = (probs if factor is None else probs * factor) - shares
        grad.scatter_add_(1, rows, -grad.gather(1, rows) * here)
        return grad.scatter_add_(1, rows, exact.where(here, 0).to(grad.dtype))

    return _Softmax(logsumexp, other, label_logits, label_logits - logsumexp, grad_logits)


class _KnownGradient(torch.autograd.Function):
    """Returns `loss` as a function of `x` whose gradient is `grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0], None, None
