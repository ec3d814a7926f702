"""What a field of the config declares about its key: the values it takes, and what it affects."""

import dataclasses
import enum
from copy import copy
from typing import Any


class Affects(enum.Flag):
    """What may be out of date when a key changes. Each reader asks `keys.affecting` for its own."""

    NOTHING = 0
    RESULT = enum.auto()  # what a job computes or measures, so a sweep runs the job again
    MODEL = enum.auto()  # what the weights compute, so a checkpoint cannot be resumed
    TOKENS = enum.auto()  # the tokens that the same files give
    DATA_ORDER = enum.auto()  # the sequence that each position of the run holds
    COSTS = enum.auto()  # a given unit's time on a given mesh, so profiles are measured again
    PLAN = enum.auto()  # the planner's choice, so a stored plan or ranking is made again
    EVERYTHING = RESULT | MODEL | TOKENS | DATA_ORDER | COSTS | PLAN


@dataclasses.dataclass(frozen=True)
class KeySpec:
    affects: Affects = Affects.EVERYTHING
    only: str = ""  # the options of its group that it applies to, between spaces; by default all
    required: str = ""  # how a value looks, if those options cannot do without one
    choices: tuple[str | int, ...] = ()
    zero: bool = False  # whether a number may be 0; otherwise it is above 0
    most: int = 2**53
    below_one: bool = False
    auto: bool = False  # whether the text `auto` leaves it open, as it does a number
    chosen_for: str = ""  # an inherited value is discarded when one of these keys changes
    secret: bool = False  # whether it may hold secrets; elsewhere `token=` is a part of a path
    action: str = ""  # what a job does with it, told before a stored config is acted on


def key(default: Any, affects: Affects, **declared: Any) -> Any:
    """A field of the config. `declared` takes the other fields of `KeySpec`."""
    metadata = {"spec": KeySpec(affects, **declared)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def spec_of(field: dataclasses.Field) -> KeySpec:
    """A field that was written without `key` counts as affecting everything."""
    return field.metadata.get("spec", KeySpec())
