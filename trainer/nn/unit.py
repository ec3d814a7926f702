"""Building one rank's units from their specs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import UnitSpec
from trainer.nn.quantized import assign, quantized_parameter
from trainer.nn.sampling import Sampler
from trainer.nn.scoring import Scoring
from trainer.nn.state import WeightSource
from trainer.nn.step import StepContext
from trainer.parallel.exchange import Exchange
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(eq=False)
class RankContext:
    """What the units of one rank share."""

    device: torch.device
    dtype: torch.dtype
    seq_len: int
    tp: TensorParallel
    cp: Exchange
    ep: Exchange
    step: StepContext
    rank: int = 0
    source: WeightSource | None = None  # without one, parameters start as zeros
    users_units: dict[str, nn.Module] = field(default_factory=dict)
    compiled: bool = False
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)  # by global name
    scoring: Scoring | Sampler | None = None  # what the head does in place of a loss
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def held_shard(self, spec: ParamSpec) -> Shard:
        """The part of a parameter that this rank loads."""
        axis = self.ep if spec.is_expert else self.tp
        whole = spec.quantized and not spec.cuts_between_blocks(axis.size)
        return spec.shard() if whole else spec.shard(axis.size, axis.rank)

    def parameter(self, spec: ParamSpec, zeros: Tensor | None = None) -> nn.Parameter:
        """This rank's shard, which lies in any given `zeros`. One name gives one tensor."""
        if spec.name not in self.parameters:
            held = self.held_shard(spec)
            axis = self.ep if spec.is_expert else self.tp
            shape = held.shape(spec.shape)
            dtype = getattr(torch, spec.dtype or "", self.dtype)
            if spec.quantized:
                own = spec.shard(axis.size, axis.rank)
                index = () if own == held else own.index(shape)
                weight = quantized_parameter(shape, index, self.device, dtype)
            else:
                if zeros is None:
                    zeros = torch.zeros(shape, device=self.device, dtype=dtype)
                weight = nn.Parameter(zeros, spec.trainable)
            if self.source:
                assign(weight, self.source(spec, held))
            self.parameters[spec.name] = weight
        return self.parameters[spec.name]

    def place_frozen(self, specs: Sequence[ParamSpec]) -> None:
        """Make frozen parameters end to end, by their rows, as the store lays the trained ones."""
        if not specs or any(spec.trainable or spec.name in self.parameters for spec in specs):
            return
        shapes = [self.held_shard(spec).shape(spec.shape) for spec in specs]
        rows = [shape[0] for shape in shapes]
        whole = torch.zeros(sum(rows), *shapes[0][1:], device=self.device, dtype=self.dtype)
        for spec, zeros in zip(specs, whole.split(rows), strict=True):
            self.parameter(spec, zeros)

    def shared(self, make: Callable[..., Any], *args: Hashable) -> Any:
        """`make(*args)`, which is called once for all the units that ask for it."""
        if (make, args) not in self._shared:
            self._shared[make, args] = make(*args)
        return self._shared[make, args]


def lone_context(dtype: torch.dtype, seq_len: int) -> RankContext:
    """The context of units that run on the CPU and outside any job, to be checked or traced."""
    watch = Stopwatch(device := torch.device("cpu"))
    axes = TensorParallel(watch), Exchange(watch, "cp"), Exchange(watch, "ep")
    return RankContext(device, dtype, seq_len, *axes, StepContext(watch))


class Unit(nn.Module):
    """`forward(hidden, batch)` gives the next hidden state.

    The embedding's `hidden` is the tokens, and the head gives the sum of the supervised tokens'
    losses. A `selective` unit rebuilds in its backward what is cheap to compute and large to keep.
    """

    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__()
        self.name = spec.name
        self.context = context
        self.selective = selective
        self.block: Any = spec.block
        pairs = zip(spec.block.params, spec.params, strict=True)
        self.own = {local.name: context.parameter(param) for local, param in pairs}
        self.registered = nn.ParameterList(self.own.values())


def unit_class(spec: UnitSpec) -> type[Unit]:
    return resolve_name(spec.block.module)
