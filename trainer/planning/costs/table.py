"""The table of times that planning works from."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class UnitCost:
    """A unit's times for one microbatch on one rank.

    B costs I plus W, and recomputing a unit costs its F again.
    """

    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    selective_s: float = 0.0  # what selective recomputation adds to I

    @property
    def whole_s(self) -> float:
        return self.forward_s + self.input_grad_s + self.weight_grad_s

    def to_json(self) -> list[float]:
        return [self.forward_s, self.input_grad_s, self.weight_grad_s, self.selective_s]

    @classmethod
    def from_json(cls, stored: Sequence[float]) -> "UnitCost":
        f, i, w, selective = stored
        return cls(forward_s=f, input_grad_s=i, weight_grad_s=w, selective_s=selective)


@dataclass(frozen=True)
class Profile:
    """The units' times at one microbatch size, on one rank and without its collectives."""

    units: dict[str, UnitCost]  # by UnitSpec.cost_key
    optimizer_s_per_param: float
    # Where the stages' devices are unlike: each stage's times over those above, and its budget.
    slowness: tuple[float, ...] = ()
    budgets_gib: tuple[float, ...] = ()
