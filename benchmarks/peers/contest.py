"""The comparisons, as every rank runs them."""

import gc
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from benchmarks.peers.estimates import fastest_kernels
from benchmarks.peers.job import Contender, Job, Result, Setup
from benchmarks.peers.meters import first_step, say, timed_step
from benchmarks.peers.ours import Limit, Stagewise, with_cross_entropy
from benchmarks.peers.search import SEARCHED, Search
from benchmarks.peers.straggling import slowed
from benchmarks.peers.with_deepspeed import WithDeepSpeed
from benchmarks.turns import in_turn
from trainer.config.schema import Config, LossConfig, MemoryConfig, PartitionConfig, ScheduleConfig
from trainer.data.prepare import open_data
from trainer.data.tree.batching import Batching
from trainer.data.tree.skipping import Step
from trainer.data.tree.step import lay_out
from trainer.models.blocks.block import Microbatch, TreeSize
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.planning.steps.batching import sizes_of
from trainer.training.describe import describe
from trainer.training.reference.job import data_with_reference
from trainer.training.session import shared_plan

OURS = "stagewise"
COMPILED = "stagewise_compiled"
UNSHARED = "stagewise_unshared"
UNSLICED = "stagewise_unsliced"
TRL = "trl"
# What Stagewise's variants change: a group of keys, and values in it.
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    COMPILED: ("model", {"compile": True}),
    UNSHARED: ("schedule", {"share_prefixes": False}),
    UNSLICED: ("train", {"micro_batch_size": 1}),
}
_COMPARED_STEPS = 4  # rounding differences grow with every update


def open_job(config: Config, world: World) -> Job:
    model = describe(config)
    plan = shared_plan(config, model, world)
    sequences = (config.train.steps or 0) * plan.layout.global_batch_size
    data = data_with_reference(config, model, world, sequences, plan.layout.compiled)
    return Job(config, model, plan, world, data=data)


def with_fastest_kernels(job: Job) -> Job:
    return replace(job, kernels=fastest_kernels(job)) if job.model.backend.computes else job


def _contenders(
    job: Job, names: list[str], our_layers: bool, search_again: bool, steps: int
) -> tuple[dict[str, Contender], dict[str, str]]:
    """Return the contenders, and a description of the peers' setups."""
    while gc.collect():  # the last table's contenders, whose finalizers free more
        pass
    search = Search(job, our_layers, search_again)
    setups = {name: search.best(name) for name in names if name in SEARCHED}
    gc.collect()
    contenders: dict[str, Contender] = {OURS: Stagewise(job)}
    contenders |= {name: search.build(name, setup) for name, setup in setups.items() if setup}
    described = {name: setup.describe(job.model) for name, setup in setups.items() if setup}
    for name in filter(names.__contains__, _VARIANTS):
        group, values = _VARIANTS[name]
        config = replace(job.config, **{group: replace(getattr(job.config, group), **values)})
        contenders[name] = Stagewise(open_job(config, job.world))
    if TRL in names:
        from benchmarks.peers.with_trl import with_trl  # which only this contender needs

        contenders[TRL], best = with_trl(job, steps, search_again)
        described[TRL] = str(best)
    if "limit" in names:
        contenders["limit"] = Limit(job)
    return contenders, described


def speed(
    job: Job,
    names: list[str],
    our_layers: bool,
    rounds: int,
    search_again: bool,
    slowdown: float,
    further: Mapping[str, tuple[Contender, str]] | None = None,
) -> dict[str, dict[str, Any]]:
    """A row for Stagewise, and one for each of `names` that fits the memory budget.

    With a `slowdown`, the last rank turns so many times slower once the contenders have warmed up.
    `further` contenders are built already, and come with a description of their setups.
    """
    contenders, setups = _contenders(job, names, our_layers, search_again, rounds + 1)
    for name, (contender, setup) in (further or {}).items():
        contenders[name] = contender
        setups[name] = setup
    ours = {name: each for name, each in contenders.items() if isinstance(each, Stagewise)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    order, world = list(contenders), job.world

    def take_turns(number: int) -> None:
        for name in in_turn(order, number):
            step_s, result = timed_step(world, contenders[name], number)
            results[name].append(result)
            times[name].append(step_s)
        line = "  ".join(f"{name} {times[name][-1]:.3f}" for name in order)
        say(world, f"  {f'round {number - 1}' if number > 1 else 'warm-up'}: {line}")

    take_turns(1)
    with slowed(slowdown) if slowdown > 1 and world.rank == world.size - 1 else nullcontext():
        for name, each in ours.items() if slowdown > 1 else ():
            say(world, f"  {name} settles: {each.settle()}")
        for number in range(2, rounds + 2):
            take_turns(number)
    compared = 1 if slowdown > 1 else _COMPARED_STEPS  # ours has trained on while it settled
    for name, each in ours.items():
        setups[name] = _our_setup(each.session.layout).describe(job.model)
    rows = {}
    for name in order:
        ratios = [a / b for a, b in zip(times[name][1:], times[OURS][1:], strict=True)]
        rows[name] = {
            "speed_vs": median(ratios),
            "spread": [min(ratios), max(ratios)],
            "step_s": times[name][1:],
        }
        if name in setups:
            rows[name]["setup"] = setups[name]
        if name != "limit":
            rows[name] |= {
                "losses": [result.loss for result in results[name]],
                "difference": _difference(results[name][:compared], results[OURS][:compared]),
            }
    return rows


def token_ratios(job: Job, steps: int) -> dict[str, float]:
    """The documents' tokens over those that Stagewise computes, and over the distinct ones; and
    their FLOPs over those of the distinct ones."""
    layout = job.plan.layout
    size = layout.global_batch_size
    data = open_data(job.config, job.model.vocab)[0]
    read = [data.read_examples(n * size, size) for n in range(steps)]
    laid_out = [lay_out(each, layout.batching, layout.mesh.dp) for each in read]
    total = sum(int(step.document_tokens.sum()) for step in laid_out)
    return {
        "computed": total / sum(int(step.tokens.sum()) for step in laid_out),
        "distinct": total / sum(step.tree.distinct_tokens for step in laid_out),
        "flops": _flops(job, read, shares=False) / _flops(job, read, shares=True),
    }


def _flops(job: Job, steps: list[Step], shares: bool) -> float:
    """Each step counts as one microbatch."""
    total = 0.0
    for sequences in steps:
        step = lay_out(sequences, Batching(1, share_prefixes=shares, min_shared=1), 1)
        tokens, pairs, targets = sizes_of(step).ravel().tolist()
        size = TreeSize(int(tokens), pairs, targets, 1, tokens, int(step.tree.nodes.max()))
        batch = Microbatch(1, job.config.data.seq_len, 4).holding(size)
        kernels = (kernel for unit in job.model.units for kernel in unit.block.kernels(batch))
        total += sum(kernel.calls * kernel.flops for kernel in kernels)
    return total


def _our_setup(layout: Layout) -> Setup:
    recomputed = tuple(n for n, mode in enumerate(layout.recompute) if mode != "none")
    count = f" × {layout.schedule.microbatches}" if layout.batching else ""
    return Setup(layout.schedule.name + count, layout.bounds, recomputed)


def _difference(theirs: list[Result], ours: list[Result]) -> dict[str, float]:
    """The largest relative one."""
    pairs = list(zip(theirs, ours, strict=True))
    return {
        key: max((abs(a[n] / b[n] - 1) for a, b in pairs), key=lambda x: (x != x, x))
        for n, key in enumerate(Result._fields)
    }


def memory(job: Job, with_peer: bool) -> dict[str, dict[str, Any]]:
    """Peaks under Stagewise's own plan, beside what that predicts.

    Another loss is compared with cross-entropy, and the peer with Stagewise under 1F1B.
    """
    entries: dict[str, tuple[Job, Callable[[Job], Contender]]] = {OURS: (job, Stagewise)}
    if job.config.loss != LossConfig():
        entries[f"{OURS}_cross_entropy"] = job, with_cross_entropy
    if with_peer:
        alike = _under_1f1b(job)
        setup = _our_setup(alike.plan.layout)._replace(schedule="1f1b")
        entries[f"{OURS}_1f1b"] = alike, Stagewise
        entries["deepspeed_1f1b"] = alike, partial(WithDeepSpeed, setup=setup, our_layers=False)
    rows = {
        name: {
            "setup": _our_setup(each.plan.layout).describe(job.model),
            "peak_gib": [peak / 2**30 for peak in first_step(each, partial(build, each))[1]],
        }
        for name, (each, build) in entries.items()
    }
    planned = rows[OURS] | {"peak_gib": [stage.memory_gib for stage in job.plan.stages]}
    return {"planned": planned} | rows


def _under_1f1b(job: Job) -> Job:
    """With whole sequences, and no recomputation."""
    layout = job.plan.layout
    count = layout.schedule.microbatches if job.has_examples else job.microbatches
    size = layout.micro_batch_size if job.has_examples else job.micro_batch_size
    config = replace(
        job.config,
        train=replace(job.config.train, micro_batch_size=size),
        schedule=ScheduleConfig("1f1b", count),
        memory=MemoryConfig("none"),
    )
    if layout.schedule.chunks > 1 and config.partition.cuts:
        config = replace(config, partition=PartitionConfig())
    return replace(job, config=config, plan=open_job(config, job.world).plan)
