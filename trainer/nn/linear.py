"""Linear maps whose backward comes in two halves: I for the input, and W for the weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.models.blocks.residual import Adapters
from trainer.nn import matmul
from trainer.nn.gradients import accumulator, joined
from trainer.nn.quantized import dense
from trainer.nn.unit import RankContext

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

    def add_output(self, x: Tensor, onto: Tensor) -> None:
        """Add the forward's result in place. The map must have no bias."""
        matmul.input_gradient(x, self.matrix().mT, onto)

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

    def whole(self, x: Tensor) -> Tensor:
        return self.tp.all_tokens(x) if self.tp else x


def lora_names(path: str, transposed: bool) -> tuple[str, str]:
    """The names of the matrices that take an adapter's input and that give its output.

    `lora_b @ lora_a` has the weight's shape, so a transposed weight swaps their roles.
    """
    lora_a = f"{path}.lora_a"
    lora_b = f"{path}.lora_b"
    return (lora_b, lora_a) if transposed else (lora_a, lora_b)


def _fewest(maps: Sequence[Linear]) -> Sequence[Linear]:
    """One map in place of several, if their parameters lie end to end in memory."""
    if len(maps) < 2:
        return maps
    biases = [linear.bias for linear in maps if linear.bias is not None]
    weight = joined([linear.weight for linear in maps])
    bias = joined(biases) if biases else None
    return maps if weight is None or (biases and bias is None) else [Linear(weight, bias)]


def _apart(results: Sequence[Tensor], maps: Sequence[Linear]) -> Sequence[Tensor]:
    """Each map's part of results that come apart or side by side."""
    if len(results) == len(maps):
        return results
    return results[0].split([len(linear.weight) for linear in maps], 1)


class _Second(NamedTuple):
    """An adapter's second matrix, with the indices of its first matrix and of its base."""

    linear: Linear
    first: int
    base: int


class LoraProjections(Projections):
    """The adapters' first matrices ride along with the base, so they need no further collective."""

    def __init__(
        self,
        context: RankContext,
        maps: Mapping[str, Linear],
        column: bool,
        adapters: Adapters,
        params: Mapping[str, Tensor],
        linear: Callable[[Tensor], Linear],
        joins: bool,
    ) -> None:
        owners = {name: owner for name, owner in adapters.targets if name in maps}
        firsts: dict[str, Linear] = {}  # several maps may share one
        self.seconds: list[_Second] = []
        for index, (name, base) in enumerate(maps.items()):
            if name in owners:
                first, _ = lora_names(owners[name], base.transposed)
                _, second = lora_names(name, base.transposed)
                firsts.setdefault(first, linear(params[first]))
                place = list(firsts).index(first)
                self.seconds.append(_Second(linear(params[second]), place, index))
        self.bases = list(maps.values())
        self.firsts = list(firsts.values())
        self._base = Projections(context, _fewest(self.bases) if joins else self.bases, column)
        narrowing = _fewest(self.firsts) if context.compiled else self.firsts
        super().__init__(context, [*self._base.maps, *narrowing], column)
        self._scale = adapters.scale
        self._kept_share = 1 - adapters.dropout
        self._dropping = {name: Projections(context, [firsts[name]], column) for name in firsts}

    def __call__(self, x: Tensor, rebuild: Rebuild = None) -> Sequence[Tensor]:
        results = super().__call__(x, rebuild)
        count = len(self._base.maps)
        return self._adapted(results[:count], results[count:], self._scale)

    def with_dropout(
        self, x: Tensor, rebuild: Rebuild, keep_mask: Callable[[str], Tensor]
    ) -> Sequence[Tensor]:
        """Each first matrix gets its own input, by the mask for its name. Only masks are added to
        the stash: the backward drops the input again."""
        undropped = rebuild or x.detach
        narrows: list[Tensor] = []
        for name, first in self._dropping.items():
            mask = keep_mask(name)
            narrows += first(x * mask, partial(_dropped, undropped, mask))
        return self._adapted(self._base(x), narrows, self._scale / self._kept_share)

    def _adapted(
        self, results: Sequence[Tensor], narrows: Sequence[Tensor], scale: float
    ) -> Sequence[Tensor]:
        return _AddSeconds.apply(_side_by_side(narrows) * scale, self, *results)


def _dropped(undropped: Callable[[], Tensor], mask: Tensor) -> Tensor:
    return undropped() * mask


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


def projections(
    context: RankContext,
    maps: Mapping[str, Linear],
    column: bool,
    adapters: Adapters,
    params: Mapping[str, Tensor],
    linear: Callable[[Tensor], Linear] = Linear,
    joins: bool = False,
) -> Projections:
    """The named maps, with their adapters if they have any. `linear` wraps an adapter.

    If it `joins` them, their results may come side by side as one.
    """
    if any(name in maps for name, _ in adapters.targets):
        return LoraProjections(context, maps, column, adapters, params, linear, joins)
    bases = list(maps.values())
    return Projections(context, _fewest(bases) if joins else bases, column)


class _AddSeconds(torch.autograd.Function):
    """Adds the second matrices' products to the base's results in place: nothing stashes those."""

    @staticmethod
    def forward(
        ctx: Any, narrow: Tensor, lora: LoraProjections, *results: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.lora = lora
        ctx.save_for_backward(narrow)
        adapted = tuple(result.detach() for result in results)
        outputs = _apart(adapted, lora.bases)
        inputs = _apart([narrow], lora.firsts)
        for linear, first, base in lora.seconds:
            linear.add_output(inputs[first], outputs[base])
        return adapted

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        lora = ctx.lora
        grad_outputs = _apart(grads, lora.bases)
        inputs = _apart([ctx.saved_tensors[0].detach()], lora.firsts)
        grad_inputs: dict[int, Tensor] = {}
        for linear, first, base in lora.seconds:
            grad = grad_outputs[base]
            grad_inputs[first] = linear.input_gradient(grad, grad_inputs.get(first))
            if linear.trained:
                lora.step.defer(partial(linear.add_gradients, grad, inputs[first]))
        return _side_by_side(list(grad_inputs.values())), None, *grads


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
