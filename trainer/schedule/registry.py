"""The schedules by name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer.errors import InputError
from trainer.schedule.actions import NO_LEAD, ChunkCost, Lead, Schedule
from trainer.schedule.fitting import fit
from trainer.schedule.leads import led
from trainer.schedule.orders.gpipe import gpipe
from trainer.schedule.orders.interleaved import interleaved
from trainer.schedule.orders.one_f_one_b import one_f_one_b
from trainer.schedule.orders.v_half import v_half
from trainer.schedule.orders.zb_h1 import zb_h1
from trainer.schedule.orders.zb_v import zb_v


class ScheduleKind(NamedTuple):
    order: Callable[[int, int, int], Schedule]  # from stages, microbatches and chunks
    chunks: int | None  # per stage; None where any number works
    fitted: bool = False  # whether its F, I and W may be reordered to suit the costs


KINDS = {
    "gpipe": ScheduleKind(gpipe, chunks=1),
    "1f1b": ScheduleKind(one_f_one_b, chunks=1),
    "interleaved": ScheduleKind(interleaved, chunks=None),
    "zb_h1": ScheduleKind(zb_h1, chunks=1, fitted=True),
    "zb_v": ScheduleKind(zb_v, chunks=2, fitted=True),
    "v_half": ScheduleKind(v_half, chunks=2, fitted=True),
}
NAMES = tuple(KINDS)


def build(
    name: str,
    stages: int,
    microbatches: int,
    chunks: int | None = None,
    costs: Sequence[ChunkCost] | None = None,
    transfer_s: float | Sequence[float] = 0.0,
    lead: Lead = NO_LEAD,
) -> Schedule:
    """The named schedule. Given `costs`, a zero-bubble order is fitted to them."""
    if name not in KINDS:
        raise InputError(f"schedule={name} does not exist. Use one of {', '.join(KINDS)}.")
    kind = KINDS[name]
    if kind.chunks and chunks not in (None, kind.chunks):
        raise InputError(
            f"schedule.chunks={chunks} does not go with schedule={name}, which has {kind.chunks} "
            "per stage. Leave it out, or use schedule=interleaved."
        )

    def order(count: int) -> Schedule:
        return kind.order(stages, count, chunks or kind.chunks or 2)

    plain = order(microbatches) if lead == NO_LEAD else led(order, microbatches, lead)
    return fit(plain, costs, transfer_s) if costs and kind.fitted else plain


def resized(schedule: Schedule, microbatches: int) -> Schedule:
    """The plain order of the same kind and lead, for so many microbatches."""
    return build(schedule.name, schedule.stages, microbatches, schedule.chunks, lead=schedule.lead)
