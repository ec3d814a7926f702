"""The head's matrix and the cross-entropy together, never holding all the logits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.models.blocks.vocabulary import HeadBlock
from trainer.nn import fused, matmul
from trainer.nn.batch import Batch
from trainer.nn.gradients import rows_of
from trainer.nn.linear import Linear
from trainer.nn.residual import StreamUnit

_ALIGNED_ROWS = 8  # with any other number of logits, a GPU's products miss its tensor cores


class Head(StreamUnit):
    """Both gradients are finished in the forward, so they cannot follow a later scaling of the
    loss. The loss therefore goes straight to the step, and only its value is returned."""

    block: HeadBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        inputs = self.norm(x), self.own["weight"], batch.labels.reshape(-1, 1)
        loss = _Loss.apply(*inputs, self, torch.is_grad_enabled())
        self.context.step.add_loss(loss)
        return loss.detach()

    def tables(self) -> Iterator[tuple[int, Linear]]:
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


class _Softmax(NamedTuple):
    """Over one run of the vocabulary. The tensors are (tokens, 1)."""

    total: Tensor  # the log of the denominator
    target: Tensor  # the label's logit, or 0 where the label lies in another run
    nll: Tensor  # the loss, if this run is the whole vocabulary
    error: Callable[[Tensor], Tensor]  # the logits' gradient, given the total over all runs


def _eager_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    """The probabilities are written over the logits."""
    dtype = logits.dtype
    rows = labels.clamp(0, logits.shape[1] - 1)
    logits = logits.float()
    chosen = logits.gather(1, rows)
    here = (rows == labels).float()
    nll = -torch.log_softmax(logits, 1, out=logits).gather(1, rows)
    total = chosen + nll  # any column gives it

    def error(overall: Tensor) -> Tensor:
        probs = (logits if overall is total else logits.add_(total - overall)).exp_()
        return probs.scatter_add_(1, rows, -here).to(dtype)

    return _Softmax(total, chosen * here, nll, error)


def _cpu_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    """It passes over the logits more often than the above, but takes each exponential only once."""
    dtype = logits.dtype
    rows = labels.clamp(0, logits.shape[1] - 1)
    logits = logits.float()
    chosen = logits.gather(1, rows)
    here = (rows == labels).float()
    largest = logits.amax(1, True)
    sums = logits.sub_(largest).exp_().sum(1, True)
    total = largest + sums.log()

    def error(overall: Tensor) -> Tensor:
        probs = logits.mul_((total - overall).exp_().div_(sums))
        return probs.scatter_add_(1, rows, -here).to(dtype)

    return _Softmax(total, chosen * here, largest - chosen + sums.log(), error)


def _fused_softmax(logits: Tensor, labels: Tensor) -> _Softmax:
    total, target = fused.softmax_totals(logits, labels)
    return _Softmax(total, target, total - target, lambda t: fused.softmax_error(logits, labels, t))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, table: Tensor, labels: Tensor, head: Head, learns: bool
    ) -> Tensor:
        tp = head.context.tp
        tables = list(head.tables())
        x = tp.all_tokens(own)
        supervised = labels != IGNORED
        softmax = _cpu_softmax if x.is_cpu else _eager_softmax
        product: Callable[[Tensor, Tensor], Tensor] = matmul.logits_product
        if head.context.compiled:  # the fused kernels are faster with a token's logits in one row
            softmax = _fused_softmax
            product = matmul.forward_product
        losses = x.new_empty(len(x), 1, dtype=torch.float32)
        grad = torch.empty_like(x)
        size = head.block.piece(len(x), tp.size, head.context.device.type == "cuda")
        for start in range(0, len(x), size):
            piece = slice(start, start + size)
            runs = [softmax(product(x[piece], t.matrix()), labels[piece] - at) for at, t in tables]
            overall = runs[0].total
            losses[piece] = runs[0].nll
            if tp.size > 1 or len(runs) > 1:
                sums = torch.stack([torch.stack(run[:2]) for run in runs])
                sums = torch.stack([sums[:, 0].logsumexp(0), sums[:, 1].sum(0)])
                totals, targets = tp.concatenate(sums[None]).unbind(1)
                overall = totals.logsumexp(0)
                losses[piece] = overall - targets.sum(0)
            for n, (_, linear) in enumerate(tables if learns else ()):
                error = runs.pop(0).error(overall)
                grad[piece] = linear.input_gradient(error, grad[piece] if n else None)
                if linear.trained:
                    linear.add_gradients(error, x[piece] * supervised[piece])
                del error
            del runs
        if learns:
            ctx.save_for_backward(tp.sum(grad.mul_(supervised)))
        return losses.mul_(supervised).sum()

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None
