"""A module of the user's own, as a unit of the pipeline."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.units import UnitSpec
from trainer.nn.batch import Batch, seed_of
from trainer.nn.linear import Linear, Projections
from trainer.nn.unit import RankContext, Unit


class Seeded(nn.Module):
    """Runs a user's unit with random numbers that recomputation and the layout do not change."""

    def __init__(self, unit: nn.Module, name: str) -> None:
        super().__init__()
        self.unit = unit
        self.name = name
        # A layer that the user's function put in eval mode stays there, whoever calls train().
        for layer in unit.modules():
            vars(layer).setdefault("_built_for_training", layer.training)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        draws = 0
        running = True

        def drop(layer: nn.Dropout, x: Tensor) -> Tensor:
            nonlocal draws
            if not (layer.training and 0 < layer.p < 1 and x.shape[:1] == batch.tokens.shape[:1]):
                return nn.Dropout.forward(layer, x)
            if not running:
                raise InputError(
                    f"Unit {self.name} of model._target_ recomputes an nn.Dropout itself, which "
                    "would draw other masks. Remove its checkpointing, and use memory=recompute."
                )
            draws += 1
            return x * batch.keep_mask(x.shape[1:], layer.p, self.name, draws) / (1 - layer.p)

        for layer in self.unit.modules():
            layer.training = batch.dropout_seed is not None and vars(layer).get(
                "_built_for_training", True
            )
            if type(layer) is nn.Dropout:
                vars(layer)["forward"] = partial(drop, layer)
        torch.manual_seed(seed_of(batch.dropout_seed, batch.first, self.name))
        y = self.unit(x.clone(), batch)  # the unit may work in place
        running = False
        return y


class CustomUnit(Unit):
    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        module = context.users_units[spec.name]
        ours: dict[Any, Any] = dict(zip(module.parameters(), self.own.values(), strict=True))
        for layer in module.modules():
            for name, param in layer._parameters.items():
                layer._parameters[name] = ours.get(param)
            if type(layer) is nn.Linear and "weight" in layer._parameters:
                vars(layer)["forward"] = partial(self._linear, layer)
        self.seeded = Seeded(module.to(context.device), self.name)

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return nn.Linear.forward(layer, x)
        flat = x.reshape(-1, x.shape[-1])
        y = Projections(self.context, [Linear(layer.weight, layer.bias)])(flat)[0]
        return y.view(*x.shape[:-1], y.shape[-1])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.seeded(x, batch)
        return y if self.block.kind == "head" else y.to(self.context.dtype)
