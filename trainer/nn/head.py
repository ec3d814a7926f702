"""The head's matrix and the cross-entropy together, never holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.models.footprint import head_piece
from trainer.models.units import ParamSpec
from trainer.nn.gradients import accumulator
from trainer.nn.products import add_weight_gradient, forward_product, input_gradient
from trainer.parallel.tensor import TensorParallel


def summed_loss(
    x: Tensor, table: Tensor, spec: ParamSpec, labels: Tensor, tp: TensorParallel
) -> Tensor:
    """`table` is this rank's shard of `spec`: a run of the vocabulary.

    Both gradients are finished here, so the result must be differentiated as it is, unscaled.
    """
    return _Loss.apply(x, table, spec, labels, tp, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        table: Tensor,
        spec: ParamSpec,
        labels: Tensor,
        tp: TensorParallel,
        learns: bool,
    ) -> Tensor:
        x, labels = tp.all_tokens(own), labels.reshape(-1, 1)
        supervised, first_row = labels != IGNORED, spec.shard(tp.size, tp.rank).start
        rows = (labels - first_row).clamp(0, len(table) - 1)
        here = (rows == labels - first_row).float()
        losses = torch.empty_like(here)
        grad = torch.empty_like(x)
        # Shards differ by a row at most, and all ranks must take pieces of one size.
        size = head_piece(len(x), -(-spec.shape[0] // tp.size))
        for start in range(0, len(x), size):
            piece = slice(start, start + size)
            chances, losses[piece] = _softmax(
                forward_product(x[piece], table), rows[piece], here[piece], tp
            )
            if learns:
                error = chances.scatter_add_(1, rows[piece], -here[piece]).to(x.dtype)
                grad[piece] = input_gradient(error, table)
                if table.requires_grad:
                    add_weight_gradient(accumulator(table), error, x[piece] * supervised[piece])
                del error
            del chances
        if learns:
            ctx.save_for_backward(tp.sum(grad.mul_(supervised)))
        return losses.mul_(supervised).sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None, None


def _softmax(
    logits: Tensor, rows: Tensor, here: Tensor, tp: TensorParallel
) -> tuple[Tensor, Tensor]:
    """This rank's columns of the softmax, written over the logits, and each token's loss."""
    logits = logits.float()
    chosen = logits.gather(1, rows)
    surprise = -torch.log_softmax(logits, 1, out=logits).gather(1, rows)
    chances = logits.exp_()
    if tp.size == 1:
        return chances, surprise
    total, target = chosen + surprise, chosen * here  # any column gives the denominator's log
    totals, targets = tp.concatenate(torch.stack([total, target])[None]).unbind(1)
    overall = totals.logsumexp(0)
    return chances.mul_((total - overall).exp()), overall - targets.sum(0)
