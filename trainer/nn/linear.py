"""Linear maps and table look-ups whose backward parts into I and W."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.nn.gradients import accumulator
from trainer.nn.products import add_weight_gradient, forward_product, input_gradient
from trainer.nn.unit import Workshop


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    @property
    def trains_bias(self) -> bool:
        return self.bias is not None and self.bias.requires_grad


def project(
    shop: Workshop,
    x: Tensor,
    linears: Sequence[Linear],
    *,
    enters_tp: bool = False,
    rebuild: Callable[[], Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Apply several linear maps to one (tokens, features) input.

    With `enters_tp` they are column-parallel. Only this rank's tokens of `x` are then stashed, and
    W gathers them again. With `rebuild`, `x` is not stashed at all.
    """
    # A trained parameter puts the node in the graph even where x needs no gradient.
    trained = (p for linear in linears for p in linear if p is not None and p.requires_grad)
    anchor = next(trained, None)
    return _Project.apply(x, anchor, shop, linears, enters_tp, rebuild)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        shop: Workshop,
        linears: Sequence[Linear],
        enters_tp: bool,
        rebuild: Callable[[], Tensor] | None,
    ) -> tuple[Tensor, ...]:
        trains = anchor is not None
        ctx.call = shop, linears, enters_tp, trains
        ctx.rebuild = rebuild if trains else None
        if trains and rebuild is None:
            ctx.save_for_backward(x)
        whole = shop.tp.all_tokens(x) if enters_tp else x
        return tuple(forward_product(whole, *linear) for linear in linears)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        shop, linears, enters_tp, trains = ctx.call
        grad_x = None
        if ctx.needs_input_grad[0]:
            for grad, linear in zip(grads, linears, strict=True):
                grad_x = input_gradient(grad, linear.weight, grad_x)
            if enters_tp:
                grad_x = shop.tp.sum(grad_x)
        if trains:
            if ctx.rebuild is None:
                x = ctx.saved_tensors[0].detach()
            else:
                with shop.tp.watch.aside("recompute"):
                    x, ctx.rebuild = ctx.rebuild(), None
            pairs = zip(linears, grads, strict=True)
            kept = [(m, grad) for m, grad in pairs if m.weight.requires_grad or m.trains_bias]

            def weight_gradients() -> None:
                whole = shop.tp.all_tokens(x) if enters_tp else x
                for linear, grad in kept:
                    if linear.weight.requires_grad:
                        add_weight_gradient(accumulator(linear.weight), grad, whole)
                    if linear.trains_bias:
                        accumulator(linear.bias).add_(grad.sum(0, dtype=torch.float32))

            shop.work.submit(weight_gradients)
        return grad_x, None, None, None, None, None


def look_up(
    shop: Workshop,
    table: Tensor,
    rows: Tensor,
    present: Tensor | None = None,
    padding: int | None = None,
) -> Tensor:
    """`table[rows]`, with zeros where the (tokens, 1) mask `present` is false."""
    return _LookUp.apply(table, shop, rows, present, padding)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        shop: Workshop,
        rows: Tensor,
        present: Tensor | None,
        padding: int | None,
    ) -> Tensor:
        ctx.call = table, shop, rows, present, padding
        found = table.index_select(0, rows)
        return found if present is None else found.mul_(present)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table, shop, rows, present, padding = ctx.call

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

        shop.work.submit(weight_gradient)
        return None, None, None, None, None
