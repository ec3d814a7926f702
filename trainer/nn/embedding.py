"""The token embedding, whose table's gradient can wait for W."""

from typing import Any

import torch
from torch import Tensor

from trainer.models.blocks.vocabulary import EmbeddingBlock
from trainer.nn.batch import Batch
from trainer.nn.gradients import accumulator
from trainer.nn.residual import StreamUnit
from trainer.nn.step import StepContext


class Embedding(StreamUnit):
    block: EmbeddingBlock

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        table = self.own["weight"]
        rows = tokens.flatten()
        padding = self.block.padding_token
        tp = self.context.tp
        step = self.context.step
        if tp.size == 1:
            x = look_up(table, step, rows, padding)
        else:
            first = self.block.table.shard(tp.size, tp.rank).start
            # Other ranks' tokens are spread over the table, since adding to one row often is slow.
            inside = (rows - first) % len(table)
            present = inside == rows - first
            padding = None if padding is None else padding - first
            x = tp.leave(_LookUp.apply(table, step, inside, present[:, None], padding))
        if self.block.positions:
            positions = tp.own_tokens(batch.positions.flatten())
            x = x + look_up(self.own["positions"], step, positions)
        return self.dropout(x, batch)


def look_up(table: Tensor, step: StepContext, rows: Tensor, padding: int | None = None) -> Tensor:
    """`table[rows]`. Looking up the `padding` row gives it no gradient."""
    return _LookUp.apply(table, step, rows, None, padding)


class _LookUp(torch.autograd.Function):
    """`table[rows]`, with zeros where the (tokens, 1) mask `present` is false."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        step: StepContext,
        rows: Tensor,
        present: Tensor | None,
        padding: int | None,
    ) -> Tensor:
        ctx.call = table, step, rows, present, padding
        found = table.index_select(0, rows)
        return found if present is None else found.mul_(present)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table, step, rows, present, padding = ctx.call

        def weight_gradient() -> None:
            values = grad.to(torch.float32, copy=present is not None or padding is not None)
            if present is not None:
                values.mul_(present)
            if padding is not None:
                values.mul_((rows != padding)[:, None])
            if values.is_cuda:  # each is the one that adds in a fixed order on its device
                accumulator(table).index_put_((rows,), values, accumulate=True)
            else:
                accumulator(table).index_add_(0, rows, values)

        step.defer(weight_gradient)
        return None, None, None, None, None
