"""Building one rank's units from their specs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from trainer.models.parameters import ParamSpec
from trainer.models.units import UnitSpec
from trainer.nn.state import WeightSource
from trainer.nn.step import StepContext
from trainer.parallel.tensor import TensorParallel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(eq=False)
class RankContext:
    """What the units of one rank share."""

    device: torch.device
    dtype: torch.dtype
    seq_len: int
    tp: TensorParallel
    step: StepContext
    rank: int = 0
    source: WeightSource | None = None  # without one, parameters start as zeros
    users_units: dict[str, nn.Module] = field(default_factory=dict)
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)  # by global name
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def parameter(self, spec: ParamSpec) -> nn.Parameter:
        """This rank's shard. Units that ask for one name get one tensor."""
        if spec.name not in self.parameters:
            shard = spec.shard(self.tp.size, self.tp.rank)
            dtype = getattr(torch, spec.dtype) if spec.dtype else self.dtype
            values = torch.zeros(shard.shape(spec.shape), device=self.device, dtype=dtype)
            if self.source:
                values.copy_(self.source(spec, shard))
            self.parameters[spec.name] = nn.Parameter(values, spec.trainable)
        return self.parameters[spec.name]

    def shared(self, make: Callable[..., Any], *args: Hashable) -> Any:
        """`make(*args)`, which is called once for all the units that ask for it."""
        if (make, args) not in self._shared:
            self._shared[make, args] = make(*args)
        return self._shared[make, args]


class Unit(nn.Module):
    """`forward(hidden, batch)` gives the next hidden state.

    The embedding's `hidden` is the tokens, and the head gives the sum of the supervised tokens'
    losses. A `selective` unit rebuilds in its backward what is cheap to compute and large to keep.
    """

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__()
        self.name, self.context, self.selective = spec.name, context, selective
        self.block: Any = spec.block
        pairs = zip(spec.block.params, spec.params, strict=True)
        self.own = {local.name: context.parameter(param) for local, param in pairs}
        self.registered = nn.ParameterList(self.own.values())


def unit_class(spec: UnitSpec) -> type[Unit]:
    return resolve_name(spec.block.module)
