"""Finds which parameters of a user's module are weights of linear maps, or tables."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from trainer.backends.tracing import Operation
from trainer.models.units import UnitSpec

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv}
_PRODUCTS |= {aten._grouped_mm, aten._trilinear, aten.convolution}
_LOOK_UPS = {aten.embedding, aten._embedding_bag, aten.index_select, aten.index}


class MapWeights:
    """From the operations that it observes, `found` gathers the parameters multiplied or looked up.

    A parameter also counts through what is made of parameters and constants alone, such as a
    rounded, masked or normalized copy.
    """

    def __init__(self, params: Iterable[Tensor], activation: Tensor) -> None:
        self.found: set[Tensor] = set()
        self._origins = {param.untyped_storage(): {param} for param in params}
        self._activations = {activation.untyped_storage()}

    def observe(self, operation: Operation) -> None:
        inputs = _storages(operation.inputs)
        outputs = _storages(operation.outputs)
        origins = set().union(*(self._origins.get(storage, ()) for storage in inputs))
        is_map = operation.func.overloadpacket in _PRODUCTS | _LOOK_UPS
        if is_map:
            self.found |= origins
        if is_map or not self._activations.isdisjoint(inputs):
            self._activations.update(outputs)
            origins = set()
        self._origins |= dict.fromkeys(outputs, origins)


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def with_decay(unit: UnitSpec, maps: Collection[str]) -> UnitSpec:
    """`maps` has the global names that any unit has found, since tied copies must decay alike."""
    params = (replace(param, elementwise=param.name not in maps) for param in unit.params)
    return replace(unit, params=tuple(params))
