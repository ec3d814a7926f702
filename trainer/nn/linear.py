"""Linear maps whose backward comes in two halves: I for the input, and W for the weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.models.blocks.residual import Adapters
from trainer.nn import matmul
from trainer.nn.gradients import accumulator
from trainer.nn.quantized import dense
from trainer.nn.unit import RankContext

Map = Callable[[Tensor], Tensor]
Rebuild = Callable[[], Tensor] | None


class Linear:
    """One map's three products. A `transposed` weight is stored as (inputs, outputs)."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.transposed = transposed
        self.trained = [p for p in (weight, bias) if p is not None and p.requires_grad]

    def matrix(self) -> Tensor:
        return dense(self.weight).mT if self.transposed else dense(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return matmul.forward_product(x, self.matrix(), self.bias)

    def input_gradient(self, grad: Tensor, onto: Tensor | None) -> Tensor:
        return matmul.input_gradient(grad, self.matrix(), onto)

    def add_gradients(self, grad: Tensor, x: Tensor) -> None:
        if self.weight.requires_grad:
            operands = (x, grad) if self.transposed else (grad, x)
            self.add_product(accumulator(self.weight), *operands)
        if self.bias is not None and self.bias.requires_grad:
            accumulator(self.bias).add_(self.bias_gradient(grad))

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        matmul.add_weight_gradient(total, left, right)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum(0, dtype=torch.float32)


class Projections:
    """Several maps of one (tokens, features) input.

    `column` maps are column-parallel. Only this rank's tokens of the input are then stashed, and W
    gathers them again.
    """

    def __init__(self, context: RankContext, maps: Sequence[Linear], column: bool = False) -> None:
        self.maps = maps
        self.step = context.step
        self.tp = context.tp if column else None
        # A trained parameter puts the node in the graph even where the input needs no gradient.
        self.anchor = next((param for linear in maps for param in linear.trained), None)

    def __call__(self, x: Tensor, rebuild: Rebuild = None) -> Sequence[Tensor]:
        """With a function to `rebuild` the input, that is not stashed at all."""
        return _Project.apply(x, self.anchor, self, rebuild)

    def single(self, x: Tensor) -> Tensor:
        """The output of the only map."""
        return self(x)[0]

    def whole(self, x: Tensor) -> Tensor:
        return self.tp.all_tokens(x) if self.tp else x


def lora_names(path: str, transposed: bool) -> tuple[str, str]:
    """The names of the matrices that take an adapter's input and that give its output.

    `lora_b @ lora_a` has the weight's shape, so a transposed weight swaps their roles.
    """
    lora_a = f"{path}.lora_a"
    lora_b = f"{path}.lora_b"
    return (lora_b, lora_a) if transposed else (lora_a, lora_b)


def add_lora(
    outputs: Iterable[Tensor], narrow: Tensor, scale: float, seconds: Iterable[Map]
) -> list[Tensor]:
    """Adapt the outputs of the maps whose first matrix gave `narrow`, each by its second matrix."""
    scaled = narrow * scale
    return [y + second(scaled) for y, second in zip(outputs, seconds, strict=True)]


class LoraProjections(Projections):
    """The adapters' first matrices ride along with the base, so they need no further collective."""

    def __init__(
        self,
        context: RankContext,
        maps: Mapping[str, Linear],
        column: bool,
        adapters: Adapters,
        params: Mapping[str, Tensor],
        linear: Callable[[Tensor], Linear] = Linear,
    ) -> None:
        self._names = list(maps)
        self._scale = adapters.scale
        # By the name of a first matrix, the second matrix of each map that shares it.
        self._seconds: dict[str, dict[str, Map]] = {}
        for name, owner in adapters.targets:
            if name in maps:
                first, _ = lora_names(owner, maps[name].transposed)
                _, second = lora_names(name, maps[name].transposed)
                seconds = self._seconds.setdefault(first, {})
                seconds[name] = Projections(context, [linear(params[second])]).single
        firsts = {first: linear(params[first]) for first in self._seconds}
        super().__init__(context, [*maps.values(), *firsts.values()], column)
        self._kept_share = 1 - adapters.dropout
        self._bases = Projections(context, list(maps.values()), column)
        self._firsts = {name: Projections(context, [firsts[name]], column) for name in firsts}

    def __call__(self, x: Tensor, rebuild: Rebuild = None) -> Sequence[Tensor]:
        results = super().__call__(x, rebuild)
        count = len(self._names)
        return self._adapted(results[:count], results[count:], self._scale)

    def with_dropout(
        self, x: Tensor, rebuild: Rebuild, keep_mask: Callable[[str], Tensor]
    ) -> Sequence[Tensor]:
        """Each first matrix gets its own input, by the mask for its name. Only masks are added to
        the stash: the backward drops the input again."""
        undropped = rebuild or x.detach
        narrows: list[Tensor] = []
        for name, first in self._firsts.items():
            mask = keep_mask(name)
            narrows += first(x * mask, partial(_dropped, undropped, mask))
        return self._adapted(self._bases(x), narrows, self._scale / self._kept_share)

    def _adapted(
        self, results: Sequence[Tensor], narrows: Sequence[Tensor], scale: float
    ) -> list[Tensor]:
        outputs = dict(zip(self._names, results, strict=True))
        for narrow, seconds in zip(narrows, self._seconds.values(), strict=True):
            bases = [outputs[name] for name in seconds]
            adapted = add_lora(bases, narrow, scale, seconds.values())
            outputs.update(zip(seconds, adapted, strict=True))
        return list(outputs.values())


def _dropped(undropped: Callable[[], Tensor], mask: Tensor) -> Tensor:
    return undropped() * mask


def projections(
    context: RankContext,
    maps: Mapping[str, Linear],
    column: bool,
    adapters: Adapters,
    params: Mapping[str, Tensor],
    linear: Callable[[Tensor], Linear] = Linear,
) -> Projections:
    """The named maps, with their adapters if the block has any. `linear` wraps an adapter."""
    if adapters.targets:
        return LoraProjections(context, maps, column, adapters, params, linear)
    return Projections(context, list(maps.values()), column)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, projections: Projections, rebuild: Rebuild
    ) -> tuple[Tensor, ...]:
        ctx.projections = projections
        ctx.rebuild = None if anchor is None else rebuild
        if anchor is not None and rebuild is None:
            ctx.save_for_backward(x)
        whole = projections.whole(x)
        return tuple(linear.forward(whole) for linear in projections.maps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """In an undivided backward, each of tp's two collectives runs under a product."""
        projections = ctx.projections
        grad_x = None
        pairs = list(zip(projections.maps, grads, strict=True))
        tp = projections.tp
        trained = [(linear, grad) for linear, grad in pairs if linear.trained]
        overlaps = trained and tp and tp.overlap and not projections.step.defers
        whole = tp.start_all_tokens(_input(ctx)) if overlaps else None
        summed = None
        if ctx.needs_input_grad[0]:
            for linear, grad in pairs:
                grad_x = linear.input_gradient(grad, grad_x)
            if overlaps:
                summed = tp.start_sum(grad_x)
            elif tp:
                grad_x = tp.sum(grad_x)
        if trained:
            whole = whole or partial(projections.whole, _input(ctx))
            projections.step.defer(partial(_add_gradients, trained, whole))
        return summed() if summed else grad_x, None, None, None


def _input(ctx: Any) -> Tensor:
    if ctx.rebuild is None:
        return ctx.saved_tensors[0].detach()
    with ctx.projections.step.watch.aside("recompute"):
        x = ctx.rebuild()
        ctx.rebuild = None
    return x


def _add_gradients(trained: list[tuple[Linear, Tensor]], whole: Callable[[], Tensor]) -> None:
    x = whole()
    for linear, grad in trained:
        linear.add_gradients(grad, x)
