"""The table of times that planning works from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UnitCost:
    """One microbatch on one rank. B costs I plus W, and recomputing a unit costs its F again."""

    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    selective_s: float = 0.0  # what selective recomputation adds to I


@dataclass(frozen=True)
class Profile:
    """Measured at one microbatch size, on one tp rank's shards and without tp's collectives."""

    units: dict[str, UnitCost]  # by UnitSpec.cost_key
    optimizer_s_per_param: float
