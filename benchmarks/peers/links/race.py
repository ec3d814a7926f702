"""What the ranks run: first on the fast link, to size the slow one, and then on that."""

from argparse import Namespace
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

from benchmarks.peers import contest, meters, search
from benchmarks.peers.job import Contender, Job
from benchmarks.peers.links.cables import Pace, set_delay
from benchmarks.peers.links.serial import SerialTransport
from benchmarks.peers.links.with_fsdp import SETTINGS, Settings, WithFsdp
from benchmarks.peers.meters import first_step
from benchmarks.peers.ours import Stagewise
from trainer.config.schema import Config
from trainer.parallel.world import World
from trainer.planning.costs.rates import value_bytes

FSDP = "fsdp2"
_GIB = 2**30

# What a rank keeps from the fast link, where it is quick to get.
_fsdp_peaks: dict[Settings, int] = {}
_transports: list[SerialTransport] = []


def prepare(world: World, config: Config, options: Namespace, address: str) -> Pace:
    job = contest.open_job(config, world)
    for settings in SETTINGS if FSDP in options.peer else ():
        _fsdp_peaks[settings] = max(first_step(job, partial(WithFsdp, job, settings))[1])
    if options.serial:
        _transports.append(SerialTransport(world, address, options.link == "far"))
    tokens = job.micro_batch_size * config.data.seq_len
    return Pace(
        fmean(stage.work_s - stage.recompute_s for stage in job.plan.stages),
        job.microbatches,
        tokens * job.model.hidden * value_bytes(config),
        sum(param.numel for param in job.model.params.values()) * value_bytes(config),
    )


def compare(world: World, config: Config, options: Namespace) -> dict[str, Any]:
    """The peers get Stagewise's layers, except FSDP2, and the memory of its fullest rank."""
    with _transports[0].in_use() if _transports else nullcontext(), ExitStack() as stack:
        job = contest.open_job(config, world)
        stack.enter_context(_delay_only_in_timed_steps(world))
        peak = max(first_step(job, partial(Stagewise, job))[1])
        memory = replace(config.memory, budget_gib=peak / _GIB)
        job = replace(job, config=replace(config, memory=memory))
        further = {FSDP: _best_fsdp(job, peak)} if _fsdp_peaks else {}
        rows = contest.speed(job, options.peer, True, options.rounds, True, 1.0, further)
    plan = job.plan
    return {
        "budget_gib": peak / _GIB,
        "our_layers": rows,
        "speed_vs": {name: rows[name]["speed_vs"] for name in options.peer if name in rows},
        "plan": {
            "over_measured": plan.predicted.step_s / median(rows[contest.OURS]["step_s"]),
            "lead": sum(plan.layout.schedule.lead.links),
            "links": [[*entry[:2], *entry[2][:2]] for entry in plan.network.listed],
            "limit": plan.limit,
        },
    }


def _delay_only_in_timed_steps(world: World) -> AbstractContextManager[object]:
    """Building a contender takes hundreds of round trips, and is not what is compared."""
    delay_s = set_delay(0.0) if world.rank == 0 else 0.0
    timed = meters.timed_step

    def delayed(*args: Any) -> Any:
        if world.rank:
            return timed(*args)
        set_delay(delay_s)
        try:
            return timed(*args)
        finally:
            set_delay(0.0)

    stack = ExitStack()
    for module in (contest, search):
        stack.enter_context(patch.object(module, "timed_step", delayed))
    return stack


def _best_fsdp(job: Job, budget_bytes: int) -> tuple[Contender, str]:
    """The fastest settings within the budget, or else the smallest."""
    fitting = (settings for settings in SETTINGS if _fsdp_peaks[settings] <= budget_bytes)
    settings = next(fitting, min(SETTINGS, key=_fsdp_peaks.__getitem__))
    share = _fsdp_peaks[settings] / budget_bytes
    return WithFsdp(job, settings), f"{settings}; {share:.2f} of the budget"
