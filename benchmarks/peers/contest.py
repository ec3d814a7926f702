"""The comparisons, as every rank runs them."""

import gc
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from benchmarks.peers.job import Contender, Job, Result, Setup
from benchmarks.peers.meters import first_step, say, timed_step
from benchmarks.peers.ours import Limit, Stagewise
from benchmarks.peers.search import Search
from benchmarks.peers.with_deepspeed import WithDeepSpeed
from trainer.config.schema import Config, MemoryConfig, PartitionConfig, ScheduleConfig
from trainer.parallel.world import World
from trainer.training.describe import describe
from trainer.training.session import shared_plan

OURS = "stagewise"
_COMPARED_STEPS = 4  # rounding differences grow with every update


def open_job(config: Config, world: World) -> Job:
    model = describe(config)
    return Job(config, model, shared_plan(config, model, world), world)


def speed(
    job: Job, names: list[str], our_layers: bool, rounds: int, search_again: bool
) -> dict[str, dict[str, Any]]:
    """A row for Stagewise, and one for each of `names` that fits the memory budget."""
    while gc.collect():  # the last table's contenders, whose finalizers free more
        pass
    search = Search(job, our_layers, search_again)
    setups = {name: search.best(name) for name in names if name != "limit"}
    gc.collect()
    contenders: dict[str, Contender] = {OURS: Stagewise(job)}
    contenders |= {name: search.build(name, setup) for name, setup in setups.items() if setup}
    if "limit" in names:
        contenders["limit"] = Limit(job)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    order = list(contenders)
    for number in range(1, rounds + 2):
        for name in order if number % 2 else reversed(order):
            step_s, result = timed_step(job.world, contenders[name], number)
            results[name].append(result)
            times[name].append(step_s)
        line = "  ".join(f"{name} {times[name][-1]:.3f}" for name in order)
        say(job.world, f"  {f'round {number - 1}' if number > 1 else 'warm-up'}: {line}")
    setups[OURS] = _our_setup(job)
    rows = {}
    for name in order:
        ratios = [a / b for a, b in zip(times[name][1:], times[OURS][1:], strict=True)]
        rows[name] = {
            "speed_vs": median(ratios),
            "spread": [min(ratios), max(ratios)],
            "step_s": times[name][1:],
        }
        if setup := setups.get(name):
            rows[name] |= {
                "setup": setup.describe(job.model),
                "losses": [result.loss for result in results[name]],
                "difference": _difference(results[name], results[OURS]),
            }
    return rows


def _our_setup(job: Job) -> Setup:
    layout = job.plan.layout
    recomputed = tuple(n for n, mode in enumerate(layout.recompute) if mode != "none")
    return Setup(layout.schedule.name, layout.bounds, recomputed)


def _difference(theirs: list[Result], ours: list[Result]) -> dict[str, float]:
    """The largest relative one."""
    pairs = list(zip(theirs, ours, strict=True))[:_COMPARED_STEPS]
    return {
        key: max((abs(a[n] / b[n] - 1) for a, b in pairs), key=lambda x: (x != x, x))
        for n, key in enumerate(Result._fields)
    }


def memory(job: Job) -> dict[str, dict[str, Any]]:
    """Peaks under Stagewise's own plan, and for both under 1F1B with the same cuts."""
    layout = job.plan.layout
    config = replace(
        job.config,
        train=replace(job.config.train, micro_batch_size=layout.micro_batch_size),
        schedule=ScheduleConfig("1f1b", layout.schedule.microbatches),
        memory=MemoryConfig("none"),
    )
    if layout.schedule.chunks > 1 and config.partition.cuts:
        config = replace(config, partition=PartitionConfig())
    alike = open_job(config, job.world)
    entries = {
        OURS: (job, partial(Stagewise, job)),
        f"{OURS}_1f1b": (alike, partial(Stagewise, alike)),
        "deepspeed_1f1b": (alike, partial(WithDeepSpeed, alike, _our_setup(alike), False)),
    }
    return {
        name: {
            "setup": _our_setup(each).describe(job.model),
            "peak_gib": [peak / 2**30 for peak in first_step(each, build)[1]],
        }
        for name, (each, build) in entries.items()
    }
