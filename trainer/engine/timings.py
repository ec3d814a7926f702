"""From each rank's laps to the record of a step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.engine.executor import Execution
from trainer.engine.memory import MemoryMeter
from trainer.parallel.stopwatch import COLLECTIVES, Lap
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.schedule.actions import Action, ActionKind, Transfer
from trainer.schedule.records import RankStep
from trainer.schedule.timeline import Event, Timeline, TransferEvent


class RankTimings(NamedTuple):
    """Only the ranks of the first pipeline list their events, to keep the gathering small."""

    totals: RankStep
    events: tuple[Event, ...]
    sent_s: dict[Transfer, float]
    arrived_s: dict[Transfer, float]


def summarize(
    laps: Sequence[Lap],
    opening: int,
    execution: Execution,
    memory: MemoryMeter,
    layout: Layout,
    world: World,
) -> RankTimings:
    """`opening` is the lap that began when the step's opening collective returned."""
    zero = laps[opening].start_s
    by_use: dict[str, float] = defaultdict(float)
    work_s: dict[tuple[ActionKind, int], float] = defaultdict(float)
    starts: dict[Action, float] = {}
    ends: dict[Action, float] = {}
    enclosing = "other"
    for use, action, start_s, end_s in laps:
        by_use[use] += end_s - start_s
        if use == "experts":  # it is also a part of the pass in which it lies
            by_use[enclosing] += end_s - start_s
        enclosing = use
        if action is not None:
            starts.setdefault(action, start_s - zero)
            ends[action] = end_s - zero
            if use not in COLLECTIVES:
                work_s[action.kind, action.chunk] += end_s - start_s
    recorded: dict[str, list[Tensor]] = defaultdict(list)
    for name, value in execution.metrics:
        recorded[name].append(value)
    routed = {
        int(name.split(".")[1]): counts.tolist()
        for name, counts in execution.sums.items()
        if name.startswith("layers.")
    }
    place = layout.mesh.place(world.rank)
    totals = RankStep(
        rank=world.rank,
        stage=place.stage,
        host=world.host,
        step_s=laps[-1].end_s,
        span_s=max(ends.values()),
        forward_s=by_use["forward"],
        backward_s=by_use["backward"],
        recompute_s=by_use["recompute"],
        tp_s=by_use["tp"],
        wait_s=by_use["wait"],
        data_s=by_use["data"],
        reduce_s=by_use["reduce"],
        optimizer_s=by_use["optimizer"],
        work_s=dict(work_s),
        sent_bytes=execution.sent_bytes,
        peak_bytes=memory.peak_bytes,
        reserved_bytes=memory.reserved_bytes,
        metrics={name: float(torch.stack(each).float().mean()) for name, each in recorded.items()},
        peak_stash=execution.most_stashed / layout.schedule.chunks,
        cp_s=by_use["cp"],
        ep_s=by_use["ep"],
        experts_s=by_use["experts"],
        expert_rows={layer: tuple(rows) for layer, (rows, _) in routed.items()},
        expert_padding={layer: tuple(padding) for layer, (_, padding) in routed.items()},
    )
    if place.dp or place.cp or place.tp:
        return RankTimings(totals, (), {}, {})
    return RankTimings(
        totals,
        tuple(Event(action, start_s, ends[action]) for action, start_s in starts.items()),
        {transfer: laps[lap].start_s - zero for transfer, lap in execution.sent.items()},
        {transfer: laps[lap].start_s - zero for transfer, lap in execution.arrived.items()},
    )


def timeline(ranks: Sequence[RankTimings]) -> Timeline:
    listed = [timings for timings in ranks if timings.events]
    transfers = tuple(
        TransferEvent(transfer, sent_s, listed[transfer.target].arrived_s[transfer])
        for timings in listed
        for transfer, sent_s in timings.sent_s.items()
    )
    load = listed[0].totals.load if listed else None
    parents = load.parents if load else ()
    return Timeline(tuple(timings.events for timings in listed), transfers, parents)
