"""When each action ran. The simulator and the engine both produce this."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainer.schedule.actions import Action, Transfer


class Event(NamedTuple):
    """Seconds since the collective that opens the step."""

    action: Action
    start_s: float
    end_s: float


class TransferEvent(NamedTuple):
    """A transfer. A measured arrival is when the consumer's wait returned, so it tells the
    link's delay only where the consumer had to wait."""

    transfer: Transfer
    sent_s: float
    arrived_s: float


@dataclass(frozen=True)
class Timeline:
    """One step of one pipeline."""

    stages: tuple[tuple[Event, ...], ...]
    transfers: tuple[TransferEvent, ...] = ()
    parents: tuple[int, ...] = ()  # the trunk that each microbatch reads, or -1; may be empty

    @cached_property
    def trunks(self) -> frozenset[int]:
        """The microbatches whose keys later ones read."""
        return frozenset(self.parents) - {-1}

    @cached_property
    def span_s(self) -> float:
        return max((events[-1].end_s for events in self.stages if events), default=0.0)

    @cached_property
    def utilization(self) -> tuple[float, ...]:
        """Each stage's time in actions over the span."""
        if not self.span_s:
            return (1.0,) * len(self.stages)
        return tuple(
            min(1.0, sum(end - start for _, start, end in events) / self.span_s)
            for events in self.stages
        )

    @property
    def idle_fraction(self) -> float:
        return 1 - sum(self.utilization) / len(self.stages)
