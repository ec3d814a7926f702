"""Building one rank's units from their specs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from trainer.config.schema import Config
from trainer.models.units import ModelSpec, Recompute
from trainer.nn.gradients import WeightWork
from trainer.nn.state import WeightSource
from trainer.parallel.tensor import TensorParallel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass
class Workshop:
    """What the units of one rank share."""

    config: Config
    model: ModelSpec
    recompute: tuple[Recompute, ...]
    weights: WeightSource
    tp: TensorParallel
    device: torch.device
    rank: int = 0
    users_units: dict[int, nn.Module] = field(default_factory=dict)
    work: WeightWork = field(default_factory=WeightWork)
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    _shared: dict[Callable[..., Any], Any] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.train.precision]

    def parameter(self, name: str) -> nn.Parameter:
        """This rank's shard. Units that ask for one name get one tensor."""
        if name not in self.parameters:
            spec = self.model.params[name]
            values = self.weights(spec, spec.shard(self.tp.size, self.tp.rank))
            values = values.to(self.device, self.dtype, copy=True).contiguous()
            self.parameters[name] = nn.Parameter(values, spec.trainable)
        return self.parameters[name]

    def shared(self, make: Callable[["Workshop"], Any]) -> Any:
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def factory(self, index: int) -> type["Unit"]:
        return resolve_name(self.model.units[index].factory)


class Unit(nn.Module):
    """`forward(hidden, batch)` gives the next hidden state. The embedding's `hidden` is the
    tokens, and the head gives the sum of the supervised tokens' losses."""

    def __init__(self, shop: Workshop, index: int) -> None:
        super().__init__()
        self.shop, self.spec = shop, shop.model.units[index]
        prefix = f"{self.spec.name}."
        self.own = {p.name.removeprefix(prefix): shop.parameter(p.name) for p in self.spec.params}
        self.registered = nn.ParameterList(self.own.values())
