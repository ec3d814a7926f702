"""What a stage does in a step, as data."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from trainer.errors import InputError

ActionKind = Literal["F", "I", "W", "B"]
_STASHED = {"F": 1, "I": 0, "W": -1, "B": -1}


class Action(NamedTuple):
    kind: ActionKind
    chunk: int  # counted along the model, over all stages
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of chunk {self.chunk}, microbatch {self.microbatch}"


@dataclass(frozen=True)
class Lead:
    """How many more forwards run ahead of the backwards than in a schedule's plain order."""

    trunks: int = 0  # on every chunk: the most open trunks that a microbatch may read
    # For each chunk boundary, how many more the chunks before it run. Empty stands for all 0.
    links: tuple[int, ...] = ()


NO_LEAD = Lead()


@dataclass(frozen=True)
class Schedule:
    name: str
    microbatches: int
    placement: tuple[int, ...]  # the stage of each chunk
    actions: tuple[tuple[Action, ...], ...]  # per stage, in order
    lead: Lead = NO_LEAD
    # The trunks that the backwards are numbered for, as in `trunks.py`. Empty stands for none.
    parents: tuple[int, ...] = ()

    @property
    def stages(self) -> int:
        return len(self.actions)

    @property
    def chunks(self) -> int:
        """The number of chunks on each stage."""
        return len(self.placement) // self.stages

    @cached_property
    def local_indices(self) -> tuple[int, ...]:
        """Each chunk's position among the chunks of its stage."""
        return tuple(self.placement[:n].count(stage) for n, stage in enumerate(self.placement))

    @cached_property
    def split(self) -> bool:
        """Whether the backward is run as I and W."""
        return any(action.kind == "W" for action in self.actions[0])

    def after_last_transfer(self, stage: int) -> tuple[Action, ...]:
        """The actions that a stage still runs once it has sent and received all that it does."""
        order = self.actions[stage]

        def is_remote(chunk: int) -> bool:
            return 0 <= chunk < len(self.placement) and self.placement[chunk] != stage

        for n in reversed(range(len(order))):
            kind, chunk, _ = order[n]
            onward = 1 if kind == "F" else -1
            if kind != "W" and is_remote(chunk + onward):
                return order[n + 1 :]
            if kind != "W" and is_remote(chunk - onward):
                return order[n:]
        return order

    def forwards(self) -> "Schedule":
        """The schedule of an evaluation pass."""
        actions = tuple(tuple(a for a in order if a.kind == "F") for order in self.actions)
        return replace(self, actions=actions)

    def chunks_of(self, stage: int) -> list[int]:
        return [chunk for chunk, holder in enumerate(self.placement) if holder == stage]

    def most_stashed(self) -> tuple[int, ...]:
        """For each stage, the most forwards that wait for their B or W at one time."""
        return tuple(max(accumulate(_STASHED[a.kind] for a in order)) for order in self.actions)


class Transfer(NamedTuple):
    """What `producer` on stage `source` hands to `consumer` on stage `target`."""

    producer: Action
    consumer: Action
    source: int
    target: int

    @property
    def hop(self) -> tuple[int, int]:
        return self.source, self.target


SENDS_IN_FLIGHT = 3


@dataclass(frozen=True, slots=True)
class Send:
    transfer: Transfer
    in_flight: int = SENDS_IN_FLIGHT  # the stage then waits until no more of its sends are open


@dataclass(frozen=True, slots=True)
class Receive:
    transfer: Transfer


# A stage's actions with its transfers at the points where it issues them. A stage waits for a
# receive just before it needs the data.
Program = tuple[Action | Send | Receive, ...]


class ChunkCost(NamedTuple):
    """One chunk's times for one microbatch. B costs I plus W."""

    forward_s: float
    input_grad_s: float
    weight_grad_s: float


class ScheduleError(InputError):
    """An order that cannot run. The message names the action at fault, or the cycle of waits."""
