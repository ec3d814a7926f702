"""Finds the modules that compute what a fused kernel does. It goes by no name, only by behaviour.

A module that does anything more or else, or that cannot be examined, keeps the library's code.
"""

import operator
from collections.abc import Hashable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.autograd.graph import saved_tensors_hooks

from trainer.backends.tracing import Operation, Tracer
from trainer.backends.transformers.fusion.kernels import plain
from trainer.backends.transformers.skeleton import layers_of
from trainer.models.blocks.fusion import EAGER_GATE, RMS_NORM, Fusion, ModuleCost
from trainer.models.blocks.library import LibraryBlock
from trainer.models.units import UnitSpec

_ROWS = 2, 3, 4
_TOLERANCE = 1e-5  # of a row's norm
_ACTIVATIONS = {(F.silu, None): "silu", (F.gelu, "none"): "gelu", (F.gelu, "tanh"): "gelu_tanh"}


def with_fusions(units: list[UnitSpec], model: Any) -> list[UnitSpec]:
    """`model` is a skeleton in the run's precision."""
    known: dict[Hashable, Fusion | None] = {}

    def fusions(layer: nn.Module, block: LibraryBlock) -> Iterator[Fusion]:
        trained = {param.name for param in block.params if param.trainable}
        for path, module in layer.named_modules():
            if not (path and (_may_be_norm(module) or _may_be_gate(module))):
                continue
            is_trained = f"{path}.weight" in trained
            key = is_trained, *map(_settings, module.modules())
            if key not in known:
                known[key] = fusion_of(module, model.config.dtype, is_trained)
            if found := known[key]:
                yield found._replace(path=path)

    def marked(unit: UnitSpec, layer: nn.Module) -> UnitSpec:
        assert isinstance(unit.block, LibraryBlock)
        return replace(unit, block=replace(unit.block, fusions=tuple(fusions(layer, unit.block))))

    return [units[0], *map(marked, units[1:-1], layers_of(model)), units[-1]]


def fusion_of(module: nn.Module, dtype: torch.dtype, is_trained: bool) -> Fusion | None:
    """The module's kernel, as yet without a path."""
    if all(param.dtype == dtype for param in module.parameters()):
        with suppress(Exception):  # it takes other arguments, or branches on their values
            copy = deepcopy(module)
            return _norm(copy, dtype, is_trained) if _may_be_norm(module) else _gate(copy)
    return None


def _may_be_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    has_only_it = len(list(module.parameters())) == 1 and not module._buffers
    return weight is not None and weight.dim() == 1 and has_only_it


def _may_be_gate(module: nn.Module) -> bool:
    return sum(type(child) is nn.Linear for child in module.children()) == 3


def _settings(module: nn.Module) -> Hashable:
    """It is equal only for modules that compute alike."""
    by_value = bool | int | float | str | tuple | partial | None
    public = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
    values = ((name, repr(v) if isinstance(v, by_value) else id(v)) for name, v in public)
    params = ((param.shape, param.dtype) for param in module.parameters(recurse=False))
    return type(module), *values, *params


class _MapsAsLeaves(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) is nn.Linear


def _gate(module: Any) -> Fusion | None:
    """Its operations must be exactly the formula's, so no clamp on rare values can go unseen."""
    graph = _MapsAsLeaves().trace(module.train())
    if str(graph) != str(_MapsAsLeaves().trace(module.eval())) or len(graph.nodes) != 7:
        return None
    x, *_, output = graph.nodes
    (down,) = output.args
    (product,) = down.args
    activated, up = sorted(product.args, key=lambda node: node.op)
    (gate,) = activated.args
    approximate = activated.kwargs.get(
        "approximate", "none" if activated.target is F.gelu else None
    )
    function = _ACTIVATIONS.get((activated.target, approximate))
    if not (function and product.target is operator.mul and gate.args == up.args == (x,)):
        return None
    maps = gate.target, up.target, down.target
    gate_map, up_map, _ = map(module.get_submodule, maps)
    if gate_map.weight.shape != up_map.weight.shape:
        return None
    return Fusion("", function, len(up_map.weight), EAGER_GATE, maps)


def _norm(module: Any, dtype: torch.dtype, is_trained: bool) -> Fusion | None:
    """Results and gradients must be the formula's, on rows from far below eps to very large."""
    width = len(module.weight)
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, *_ROWS, width, generator=generator)
    x = (x + 1) * torch.logspace(-8, 4, x[..., 0].numel()).view(*_ROWS, 1)
    module.weight = nn.Parameter(torch.randn(width, generator=generator))

    def results(function: Any) -> list[Tensor]:
        leaf = x.clone().requires_grad_()
        with torch.enable_grad():
            y = function(leaf)
        return [y.detach(), *torch.autograd.grad(y, (leaf, module.weight), grad)]

    def is_its_formula(fusion: Fusion) -> bool:
        ours = results(partial(plain, fusion, other=module.weight)) * 2
        pairs = zip(ours, theirs, strict=True)
        return all(((a - b).norm(dim=-1) <= _TOLERANCE * b.norm(dim=-1)).all() for a, b in pairs)

    theirs = results(module.train()) + results(module.eval())
    candidates = (
        Fusion("", RMS_NORM, width, ModuleCost(), (), eps, offset, is_trained)
        for eps in vars(module).values()
        if type(eps) is float
        for offset in (0.0, 1.0)
    )
    found = next(filter(is_its_formula, candidates), None)
    module.to(dtype).requires_grad_(is_trained)
    if not found or module(x.to(dtype)).dtype != dtype:
        return None
    return found._replace(eager=_cost(module, x.to(dtype).requires_grad_()))


def _cost(module: nn.Module, x: Tensor) -> ModuleCost:
    """A weight and the rows' statistics are too small to count."""
    operations: list[Operation] = []
    stashed: dict[int, Tensor] = {}
    grad = torch.ones_like(x)

    def stash(tensor: Tensor) -> Tensor:
        stashed[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def copies(tensors: list[Tensor]) -> float:
        large = (t for t in tensors if t.untyped_storage().nbytes() >= x.nbytes)
        return sum(tensor.nbytes for tensor in large if tensor.numel() >= x.numel()) / x.nbytes

    def work() -> tuple[int, float]:
        done = [each for each in operations if not each.func.is_view and each.outputs]
        operations.clear()
        return len(done), sum(copies(each.inputs + each.outputs) for each in done)

    with torch.enable_grad(), Tracer(operations.append):
        with saved_tensors_hooks(stash, lambda tensor: tensor):
            y = module(x)
        forward_calls, forward_passes = work()
        y.backward(grad)
        backward_calls, backward_passes = work()
    kept = copies(list(stashed.values()))
    return ModuleCost(forward_calls, backward_calls, forward_passes, backward_passes, kept)
