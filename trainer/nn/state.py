"""The one view of a rank's state, by global parameter name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trainer.models.parameters import ParamSpec, Shard

# Gives a shard of a parameter's initial value, on the CPU.
WeightSource = Callable[[ParamSpec, Shard], Tensor]


@dataclass(frozen=True)
class Fragment:
    """The run of a trainable parameter's flattened shard that this rank updates."""

    param: ParamSpec
    shard: Shard
    offset: int  # into the flattened shard
    values: dict[str, Tensor]  # flat, live fp32 views: "weight", and the optimizer's own names
    gradient: Tensor
    primary: bool  # over all ranks, the primary fragments cover every value exactly once


class State(Protocol):
    updates: int  # how many optimizer steps have been applied

    def fragments(self) -> list[Fragment]: ...

    def frozen(self) -> dict[str, dict[str, Tensor]]:
        """The weights that no gradient trains, each as the flat tensors in which it is held."""

    def refresh_weights(self) -> None:
        """Pass changed fragments on to the weights that compute. Every rank calls this."""
