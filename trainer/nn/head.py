"""The head's matrix and the cross-entropy together, never holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.models.blocks.vocabulary import HeadBlock
from trainer.nn.batch import Batch
from trainer.nn.linear import Linear
from trainer.nn.residual import StreamUnit
from trainer.parallel.tensor import TensorParallel


class Head(StreamUnit):
    """Both gradients are finished in the forward, so they cannot follow a later scaling of the
    loss. The loss therefore goes straight to the step, and only its value is returned."""

    block: HeadBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        inputs = self.norm(x), self.own["weight"], batch.labels
        loss = _Loss.apply(*inputs, self.block, self.context.tp, torch.is_grad_enabled())
        self.context.step.add_loss(loss)
        return loss.detach()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        table: Tensor,
        labels: Tensor,
        block: HeadBlock,
        tp: TensorParallel,
        learns: bool,
    ) -> Tensor:
        x, labels, linear = tp.all_tokens(own), labels.reshape(-1, 1), Linear(table)
        supervised, first_row = labels != IGNORED, block.table.shard(tp.size, tp.rank).start
        rows = (labels - first_row).clamp(0, len(table) - 1)
        here = (rows == labels - first_row).float()
        losses, grad = torch.empty_like(here), torch.empty_like(x)
        size = block.piece(len(x), tp.size)
        for start in range(0, len(x), size):
            piece = slice(start, start + size)
            probs, losses[piece] = _softmax(linear.forward(x[piece]), rows[piece], here[piece], tp)
            if learns:
                error = probs.scatter_add_(1, rows[piece], -here[piece]).to(x.dtype)
                grad[piece] = linear.input_gradient(error, None)
                if linear.trained:
                    linear.add_gradients(error, x[piece] * supervised[piece])
                del error
            del probs
        if learns:
            ctx.save_for_backward(tp.sum(grad.mul_(supervised)))
        return losses.mul_(supervised).sum()

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None, None


def _softmax(
    logits: Tensor, rows: Tensor, here: Tensor, tp: TensorParallel
) -> tuple[Tensor, Tensor]:
    """This rank's columns of the softmax, written over the logits, and each token's loss."""
    logits = logits.float()
    chosen = logits.gather(1, rows)
    nll = -torch.log_softmax(logits, 1, out=logits).gather(1, rows)
    probs = logits.exp_()
    if tp.size == 1:
        return probs, nll
    total, target = chosen + nll, chosen * here  # any column gives the denominator's log
    totals, targets = tp.concatenate(torch.stack([total, target])[None]).unbind(1)
    overall = totals.logsumexp(0)
    return probs.mul_((total - overall).exp()), overall - targets.sum(0)
