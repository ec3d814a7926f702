"""Linear maps whose backward comes in two halves: I for the input, and W for the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.models.blocks.residual import Adapters
from trainer.nn import products
from trainer.nn.gradients import accumulator
from trainer.nn.unit import RankContext

Rebuild = Callable[[], Tensor] | None


class Linear:
    """One map's three products. Another way to store a weight is a subclass of this."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.trained = [p for p in (weight, bias) if p is not None and p.requires_grad]

    def forward(self, x: Tensor) -> Tensor:
        return products.forward_product(x, self.weight, self.bias)

    def input_gradient(self, grad: Tensor, onto: Tensor | None) -> Tensor:
        return products.input_gradient(grad, self.weight, onto)

    def add_gradients(self, grad: Tensor, x: Tensor) -> None:
        if self.weight.requires_grad:
            products.add_weight_gradient(accumulator(self.weight), grad, x)
        if self.bias is not None and self.bias.requires_grad:
            accumulator(self.bias).add_(grad.sum(0, dtype=torch.float32))


class Projections:
    """Several maps of one (tokens, features) input.

    `column` maps are column-parallel. Only this rank's tokens of the input are then stashed, and W
    gathers them again.
    """

    def __init__(self, context: RankContext, maps: Sequence[Linear], column: bool = False) -> None:
        self.maps, self.step, self.tp = maps, context.step, context.tp if column else None
        # A trained parameter puts the node in the graph even where the input needs no gradient.
        self.anchor = next((param for linear in maps for param in linear.trained), None)

    def __call__(self, x: Tensor, rebuild: Rebuild = None) -> Sequence[Tensor]:
        """With a function to `rebuild` the input, that is not stashed at all."""
        return _Project.apply(x, self.anchor, self, rebuild)

    def whole(self, x: Tensor) -> Tensor:
        return self.tp.all_tokens(x) if self.tp else x


class LoraProjections(Projections):
    """The adapters' first matrices ride along with the base, so they need no further collective."""

    def __init__(
        self,
        context: RankContext,
        maps: Mapping[str, Linear],
        column: bool,
        adapters: Adapters,
        params: Mapping[str, Tensor],
    ) -> None:
        targets = {name: first for name, first in adapters.targets if name in maps}
        firsts = list(dict.fromkeys(targets.values()))
        narrowing = [Linear(params[f"{first}.lora_a"]) for first in firsts]
        super().__init__(context, [*maps.values(), *narrowing], column)
        self._count, self._scale = len(maps), adapters.scale
        # For each adapted map: its place among the results, its first matrix's, and its second.
        self._seconds = [
            (
                list(maps).index(name),
                len(maps) + firsts.index(first),
                Projections(context, [Linear(params[f"{name}.lora_b"])]),
            )
            for name, first in targets.items()
        ]

    def __call__(self, x: Tensor, rebuild: Rebuild = None) -> Sequence[Tensor]:
        results = list(super().__call__(x, rebuild))
        results[self._count :] = [narrow * self._scale for narrow in results[self._count :]]
        for base, narrow, second in self._seconds:
            results[base] = results[base] + second(results[narrow])[0]
        return results[: self._count]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, projections: Projections, rebuild: Rebuild
    ) -> tuple[Tensor, ...]:
        ctx.projections, ctx.rebuild = projections, None if anchor is None else rebuild
        if anchor is not None and rebuild is None:
            ctx.save_for_backward(x)
        whole = projections.whole(x)
        return tuple(linear.forward(whole) for linear in projections.maps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        projections, grad_x = ctx.projections, None
        pairs = list(zip(projections.maps, grads, strict=True))
        if ctx.needs_input_grad[0]:
            for linear, grad in pairs:
                grad_x = linear.input_gradient(grad, grad_x)
            if projections.tp:
                grad_x = projections.tp.sum(grad_x)
        if trained := [(linear, grad) for linear, grad in pairs if linear.trained]:
            if ctx.rebuild is None:
                x = ctx.saved_tensors[0].detach()
            else:
                with projections.step.watch.aside("recompute"):
                    x, ctx.rebuild = ctx.rebuild(), None

            def weight_gradients() -> None:
                whole = projections.whole(x)
                for linear, grad in trained:
                    linear.add_gradients(grad, whole)

            projections.step.defer(weight_gradients)
        return grad_x, None, None, None
