"""What a trunk lends to later microbatches, and the gradients that they give back.

Lent tensors stay on their rank. Each microbatch keeps an autograd graph of its own: a borrower's
ends at the loan, and the trunk's has one more root, which takes up what the borrowers have left.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.tree.microbatch import TokenTree
from trainer.nn.batch import Batch, to_device

if TYPE_CHECKING:
    from trainer.nn.step import StepContext


class Loan:
    """The tensors that one unit lends for one microbatch."""

    def __init__(self, tree: TokenTree, name: Hashable, tensors: Sequence[Tensor]) -> None:
        self.key = tree, name
        self.last_reader = tree.last_reader
        self.tensors: tuple[Tensor, ...] | None = tuple(map(_kept, tensors))  # None once closed
        self._gradients: list[Tensor | None] = [None] * len(tensors)

    def add_gradients(self, grads: Sequence[Tensor | None]) -> None:
        assert self.tensors is not None, "A trunk's backward ran before that of a descendant."
        for n, (total, grad) in enumerate(zip(self._gradients, grads, strict=True)):
            if grad is not None and total is None:
                self._gradients[n] = grad.to(torch.float32, copy=True)
            elif grad is not None and total is not None:
                total.add_(grad)

    def take_gradients(self) -> list[Tensor | None]:
        gradients = self._gradients
        self._gradients = []
        return gradients


def _kept(tensor: Tensor) -> Tensor:
    """Where nothing is stashed, a view must not keep all of its base."""
    is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
    return tensor.clone() if is_part and not torch.is_grad_enabled() else tensor.detach()


class Borrow(torch.autograd.Function):
    """Gives a loan's tensors. They need a gradient if one of the further arguments does."""

    @staticmethod
    def forward(ctx: Any, loan: Loan, *like: Tensor) -> tuple[Tensor, ...]:
        assert loan.tensors is not None
        ctx.loan = loan
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in loan.tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.loan.add_gradients(grads)
        return (None,) * len(ctx.needs_input_grad)


class TakeUp(torch.autograd.Function):
    """Gives a scalar of no meaning, whose gradient is what the loan's borrowers have added."""

    @staticmethod
    def forward(ctx: Any, loan: Loan, *tensors: Tensor) -> Tensor:
        ctx.loan = loan
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.loan.take_gradients()


def with_past(
    step: "StepContext", batch: Batch, name: Hashable, *own: Tensor
) -> list[list[Tensor]]:
    """For each (tokens, …) tensor, lend the lent nodes' rows, and return the past's in pieces."""
    tree = batch.tree
    assert tree is not None
    loans = zip(tree.ancestors, step.borrow(batch, name, *own), strict=True)
    pieces = [[x[: each.nodes] for x in tensors] for each, tensors in loans if each.nodes]
    if tree.lends:
        step.lend(batch, name, *(_lent_rows(x, batch, tree) for x in own))
    return [[tensors[n] for tensors in pieces] for n in range(len(own))]


def _lent_rows(x: Tensor, batch: Batch, tree: TokenTree) -> Tensor:
    """Adjacent nodes need no copy."""
    runs = tree.lent or [(0, 0)]
    if len(runs) == 1:
        return x[slice(*runs[0])]
    return x.index_select(0, batch.derived(_lent_nodes))


def _lent_nodes(tree: TokenTree, device: torch.device) -> Tensor:
    return to_device(np.concatenate([np.arange(*run) for run in tree.lent]), device)
