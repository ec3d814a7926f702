"""A run's live re-cuts, and the record from which a resume takes the newest cuts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainer import __version__
from trainer.errors import InputError
from trainer.runs.files import RECUTS, Json, as_json, parse, read_json, write_json


@dataclass(frozen=True)
class Recut:
    step: int  # the first one on the new cuts
    old_cuts: tuple[float, ...]
    cuts: tuple[float, ...]
    promised_gain: float  # this and the next are shares of the step before the re-cut
    measured_gain: float | None = None
    stall_s: float | None = None  # how long the move held up training

    def to_json(self) -> Json:
        return as_json(self)


class StoredRecuts(NamedTuple):
    recuts: tuple[Recut, ...] = ()
    plan: Json | None = None  # the newest, if it still suits the config


def write_recuts(folder: Path, recuts: Sequence[Recut], plan: Json, plan_inputs: Json) -> None:
    """`plan_inputs` are the config's keys that decide a plan."""
    listed = [recut.to_json() for recut in recuts]
    record = {"recuts": listed, "version": __version__, "plan_inputs": plan_inputs, "plan": plan}
    write_json(folder / RECUTS, record, indent=None)


def read_recuts(folder: Path, plan_inputs: Json) -> StoredRecuts:
    """A record that a host's crash has damaged counts as none, so that it bars no resume."""
    with suppress(InputError, KeyError, TypeError, ValueError):
        if stored := read_json(folder / RECUTS):
            suits = (stored["version"], stored["plan_inputs"]) == (__version__, plan_inputs)
            recuts = parse(tuple[Recut, ...], stored["recuts"])
            return StoredRecuts(recuts, stored["plan"] if suits else None)
    return StoredRecuts()
