"""The optimizers. Each is a file that is named after its `optim.kind`.

Planning reads their descriptions, so a file imports torch only inside the methods that compute.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from trainer.config.schema import OptimConfig

if TYPE_CHECKING:
    from torch import Tensor


class ParamGroup(NamedTuple):
    """A flat run of fp32 values that one rank updates. It may start or end inside a parameter."""

    master: "Tensor"
    gradients: "Tensor"
    moments: dict[str, "Tensor"]
    decays: bool


class Update(NamedTuple):
    lr: float
    divisor: "Tensor | None"  # None if the gradients have been divided already
    earlier: int  # the number of updates before this one


class Optimizer(ABC):
    """An update rule. The engine holds its state, and so can shard, offload, save and move it."""

    name: str  # a run resumes only with an optimizer of the same name
    moments: tuple[str, ...]  # the fp32 values that it keeps for each weight, by their stored names
    accesses: int  # how many fp32 values its step reads or writes for each weight
    matrix_rule: "MatrixRule | None" = None  # if set, it updates the layers' matrices instead

    def __init__(self, config: OptimConfig) -> None:
        self.config = config

    def rule_for(self, matrices: bool) -> "Optimizer":
        """The rule that updates the layers' matrices, or else all other parameters."""
        return self.matrix_rule if matrices and self.matrix_rule else self

    def initial_moments(self, master: "Tensor") -> dict[str, "Tensor"]:
        return {name: master.new_zeros(master.shape) for name in self.moments}

    @abstractmethod
    def step(self, groups: Sequence[ParamGroup], update: Update) -> None:
        """Divide the gradients in place by the update's divisor, and apply them."""


class MatrixRule(Optimizer):
    """A rule that needs whole matrices for one of its three parts, and flat runs for the others.

    Each part leaves its result in the gradients' place: `directions`, `transform`, then `step`.
    """

    @abstractmethod
    def directions(self, groups: Sequence[ParamGroup]) -> None:
        """Update the moments from gradients that have been divided already."""

    @abstractmethod
    def transform(self, directions: "Tensor") -> "Tensor":
        """Return the updates for a stack of whole matrices, in their type."""

    @abstractmethod
    def flops(self, rows: int, columns: int) -> float:
        """The arithmetic of transforming one matrix."""

    @abstractmethod
    def moved_values(self, rows: int, columns: int) -> float:
        """How many values that reads or writes."""


def optimizer_of(config: OptimConfig) -> Optimizer:
    return import_module(f"{__name__}.{config.kind}").OPTIMIZER(config)
