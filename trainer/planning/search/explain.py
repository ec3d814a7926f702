"""Why the winner won, and what holds it back."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from trainer.console import wording
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.planning.costs.analytic import analytic_profile, shares_by_cause
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.network import GBIT
from trainer.planning.plan import Alternative, Plan
from trainer.planning.search.joint import SearchResult
from trainer.planning.search.lower_bounds import least_budget_bytes
from trainer.planning.search.options import (
    Option,
    batching_overrides,
    budget_override,
)
from trainer.planning.search.trial import Candidate
from trainer.planning.steps.sample import AssumedSample
from trainer.schedule.links import slow_links

_WORTH_NAMING = 0.005
_LARGE_BUBBLE = 0.25
_LITTLE_ARITHMETIC = 0.5
_MUCH_SHARED = 1.1  # a step's tokens over its distinct ones
_SLOW_LINKS = "slow links"
_LINKS_NAMED = 3
_FILLING = 4  # microbatches per stage, which keep even 1F1B's bubble under a fifth


def size(gib: float) -> str:
    for unit, number in (("GiB", gib), ("MiB", gib * 2**10), ("KiB", gib * 2**20)):
        if number >= 1:
            return f"{number:.{2 if number < 10 else 1}f} {unit}"
    return f"{gib * GIB:.0f} B"


def count(number: int) -> str:
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{unit}"
    return str(number)


def duration(total_s: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if total_s >= unit_s:
            return f"{total_s / unit_s:,.1f} {unit}"
    return wording.seconds(total_s)


def step_parts(candidate: Candidate) -> dict[str, float]:
    """The step in seconds, by cause."""
    work = candidate.trial.workload
    loads = candidate.loads
    microbatches = candidate.trial.schedule.microbatches
    span_s = max(candidate.ends_s)
    even_s = span_s / candidate.trial.stretch
    busy_s = microbatches * fmean(load.work_s for load in loads)
    recompute_s = microbatches * fmean(sum(s.extra_s for s in load.stashes) for load in loads)
    share = microbatches / len(loads)
    split = candidate.trial.schedule.split
    tp_s = share * sum(sum(own.tp) - (0 if split else sum(own.hidden)) for own in work.collectives)
    cp_s = share * 2 * sum(own.cp_s for own in work.collectives)
    ep_s = share * 2 * sum(own.ep_s for own in work.collectives)
    offloaded = work.config.memory.offload == "optimizer"
    update_s = max(load.optimizer_s for load in loads)
    queued_s = _waiting_for_links_s(candidate)
    trips_s = work.round_trips_s(candidate.trial.schedule.placement)
    return {
        "arithmetic": busy_s - recompute_s - tp_s - cp_s - ep_s,
        "the bubble": even_s - queued_s - microbatches * candidate.slowest_s,
        _SLOW_LINKS: queued_s + trips_s,
        "uneven microbatches": span_s - even_s,
        "uneven stages": microbatches * candidate.slowest_s - busy_s,
        "recomputation": recompute_s,
        "tensor-parallel collectives": tp_s,
        "context-parallel exchanges": cp_s,
        "the experts' exchanges": ep_s,
        "gradient reduction": candidate.step_s - span_s - update_s - trips_s,
        "the offloaded optimizer" if offloaded else "the optimizer": update_s,
    }


def _waiting_for_links_s(candidate: Candidate) -> float:
    """What the span would lose if all transfers were free, where some link is slow."""
    trial = candidate.trial
    if not slow_links(trial.transfer_s):
        return 0.0
    return max(candidate.ends_s) / trial.stretch - trial.graph.span_s(candidate.costs)


def _named(candidate: Candidate, cause: str) -> str:
    """The cause, with the links that it lies in."""
    work = candidate.trial.workload
    if cause == "gradient reduction" and _sums_over_slow_network(work):
        return f"{cause} over the network"
    if cause != _SLOW_LINKS:
        return cause
    links = sorted(link.stages for link in slow_links(candidate.trial.transfer_s))
    pairs = [f"{low} and {high}" for low, high in links]
    if len(pairs) > _LINKS_NAMED:
        return f"the {len(pairs)} slow links between stages"
    return f"the slow link{'s' * (len(pairs) > 1)} between stages {', and '.join(pairs)}"


def _sums_over_slow_network(work: Workload) -> bool:
    network = work.rates.network
    link = network.slowest_within(work.mesh.stage_size)
    return bool(link and work.mesh.axes["replicas"] > 1 and not network.is_fast(link))


def limit(candidate: Candidate) -> str:
    parts = step_parts(candidate)
    losses = sorted(list(parts.items())[1:], key=lambda part: -part[1])
    named = [
        f"{seconds / candidate.step_s:.1%} to {_named(candidate, cause)}"
        for cause, seconds in losses
        if seconds > _WORTH_NAMING * candidate.step_s
    ]
    within = _within_units(candidate.trial.workload)
    if not named:
        return within.strip() or "Only arithmetic limits the step."
    starved = parts["the bubble"] > _LARGE_BUBBLE * candidate.step_s
    advice = _larger_batch(candidate) if starved else ""
    return f"The step loses {', '.join(named)}.{advice}{within}"


def _within_units(work: Workload) -> str:
    """Where a GPU's time goes, if most of it is not arithmetic. No layout changes that."""
    if work.emulated or not work.batch.cuda:
        return ""
    shares = shares_by_cause(work.config, work.model, work.batch)
    if (arithmetic := shares.pop("arithmetic")) >= _LITTLE_ARITHMETIC:
        return ""
    others = sorted(shares.items(), key=lambda item: -item[1])
    named = [f"{share:.0%} to {cause}" for cause, share in others if share >= 0.01]
    return (
        f" By the hardware's rates, only {arithmetic:.0%} of the layers' own time is arithmetic: "
        f"they lose {', '.join(named)}."
    )


def _larger_batch(candidate: Candidate) -> str:
    work = candidate.trial.workload
    now = candidate.trial.schedule.microbatches
    total = work.global_batch_size(now)
    enough = _FILLING * work.mesh.pp
    filling = math.ceil(enough * total / now)
    return (
        f" train.global_batch_size={total} leaves each pipeline {now} "
        f"microbatch{'es' * (now > 1)}; {filling} would fill it with {enough}."
    ) * (now < enough) + _why_unsliced(work)


def _why_unsliced(work: Workload) -> str:
    config = work.config
    if work.slices or (work.steps and work.steps.batching.slices) or work.emulated:
        return ""
    if why := work.model.why_no_trunks:
        return f" This model's sequences cannot be sliced, because {why}."
    if config.schedule.open_trunks == 0:
        return " Nothing is sliced, because schedule.open_trunks=0."
    if config.schedule.microbatches or config.train.micro_batch_tokens:
        return " Nothing is sliced, because the microbatches are given."
    return ""


def lost_by(loser: Candidate, winner: Candidate, work_ratio: float = 1.0) -> str:
    """`work_ratio` is the winner's global batch over the loser's."""
    behind = loser.step_s * work_ratio / winner.step_s - 1 if winner.step_s else 0.0
    if behind < 0.0005:
        pace = f"{-behind:.1%} faster" if behind < -0.0005 else "as fast"
        return f"{pace}, but no simpler or smaller"
    ours = step_parts(winner)
    theirs = step_parts(loser)
    cause = max(ours, key=lambda part: theirs[part] * work_ratio - ours[part])
    if cause == "arithmetic":
        ratio = _computed_tokens(loser) * work_ratio / _computed_tokens(winner)
        cause = "less is shared" if ratio > 1 + behind / 2 else "more, smaller operations"
    return f"{behind:.1%} slower: {cause}"


def _computed_tokens(candidate: Candidate) -> float:
    work = candidate.trial.workload
    if work.steps:
        return work.steps.sizes.computed_tokens
    return work.step_tokens(candidate.trial.schedule.microbatches)


def _of_budget(needed_bytes: float, budget_bytes: float) -> str:
    """Such as "77.2 GiB of 72", with as many digits as it takes to tell the two apart."""
    unit = size(needed_bytes / GIB).split()[1]
    scale = 1024 ** ("B", "KiB", "MiB", "GiB").index(unit)
    needed = needed_bytes / scale
    budget = budget_bytes / scale
    digits = next((n for n in range(1, 5) if round(needed, n) != round(budget, n)), 5)
    return f"{round(needed, digits):,g} {unit} of {round(budget, digits):,g}"


def _shortfall(candidate: Candidate) -> str:
    stage = candidate.rooms_bytes.index(min(candidate.rooms_bytes))
    budget = candidate.trial.workload.budgets[stage]
    return f"stage {stage} needs {_of_budget(candidate.loads[stage].peak_bytes, budget)}"


def _not_simulated(work: Workload, option: Option, behind: float) -> str:
    """`behind` is how much longer than the winner's step the option's lower bound is."""
    if behind == math.inf:
        return f"needs {_of_budget(least_budget_bytes(work, option), fmean(work.budgets))}"
    if behind >= 0.0005:
        return f"at least {behind:.1%} slower"
    return f"not simulated; at most {max(0.0, -behind):.1%} faster"


def option_overrides(option: Option, work: Workload) -> tuple[str, ...]:
    batch: tuple[str, ...] = (f"train.micro_batch_size={option.micro_batch_size}",)
    total = []
    if work.slices:
        batch = (f"schedule.open_trunks={work.open_trunks}",)
    if work.steps:
        batch = batching_overrides(work.steps.batching, work.model)
        # Without this key, schedule.microbatches would set the global batch.
        total = [f"train.global_batch_size={work.global_batch_size(option.microbatches)}"]
    return (
        *total,
        f"schedule={option.schedule}",
        *([f"schedule.chunks={option.chunks}"] if option.chunks > 1 else []),
        *batch,
    )


def runners_up(result: SearchResult, winner: Candidate) -> tuple[Alternative, ...]:
    """The best of each other schedule, the winning schedule's next best, and the best that does
    the opposite about trunks and slices."""
    schedule = winner.trial.schedule
    work = winner.trial.workload
    chosen = Option(schedule.name, schedule.chunks, schedule.microbatches, work.size, schedule.lead)
    rows: dict[str, Alternative] = {}

    def row_of(option: Option) -> str:
        return option.schedule if bool(option.lead.trunks) == bool(chosen.lead.trunks) else ""

    def is_new(option: Option) -> bool:
        """No override sets the lead before slow links, so that alone makes no runner-up."""
        led = option._replace(lead=replace(option.lead, links=chosen.lead.links))
        return led != chosen and row_of(option) not in rows

    for option, other in sorted(result.tried.items(), key=lambda item: item[1].merit):
        if is_new(option):
            step_s = None if other.excess_bytes else other.step_s
            verdict = _shortfall(other) if other.excess_bytes else lost_by(other, winner)
            rows[row_of(option)] = Alternative(
                option_overrides(option, other.trial.workload),
                step_s,
                other.peak_bytes / GIB,
                verdict,
            )
    for option, lower_bound_s in sorted(result.lower_bounds_s.items(), key=lambda item: item[1]):
        if is_new(option) and winner.step_s:
            behind = lower_bound_s / winner.step_s - 1
            verdict = _not_simulated(result.workloads[option], option, behind)
            step_s = lower_bound_s if behind < math.inf else None
            overrides = option_overrides(option, result.workloads[option])
            rows[row_of(option)] = Alternative(overrides, step_s, None, verdict)
    return tuple(rows.values())


def warnings(work: Workload) -> tuple[str, ...]:
    mesh = work.mesh
    network = work.rates.network
    node = network.common
    crosses = (
        network.node(mesh.size - 1) and node % mesh.tp and work.config.hardware.device == "cuda"
    )
    return (
        *([crossing(mesh.tp, node)] if crosses else []),
        *_about_network(work),
        *_about_kernels(work),
        *_about_examples(work),
    )


def _about_network(work: Workload) -> Iterator[str]:
    """What a plan cannot change once the ranks have started: the mesh, and the hosts' order."""
    if not ((network := work.network) and network.listed):
        return
    if _sums_over_slow_network(work) and (link := network.slowest_within(work.mesh.stage_size)):
        yield (
            "Gradients are summed over a slow network, which stages would use far less. Leave the "
            f"mesh open, and add hardware.network_gbit_per_s={link.bytes_per_s / GBIT:.2g}."
        )
    elif order := network.better_order():
        numbers = ", ".join(map(str, order))
        yield f"Listing the hosts in the order {numbers} would avoid a slow link."


def _about_kernels(work: Workload) -> Iterator[str]:
    if not (work.batch.cuda and (missing := work.model.missing_kernels)):
        return

    def units_s(model: ModelSpec) -> float:
        costs = analytic_profile(work.config, model, work.batch).units
        return sum(costs[unit.cost_key].whole_s for unit in model.units)

    gain = units_s(work.model) / units_s(work.model.with_kernels())
    yield (
        f"This model's recurrent layers run as many small kernels. `pip install "
        f"{' '.join(missing)}` would make all its layers together about {gain:.1f} times as fast."
    )


def _about_examples(work: Workload) -> Iterator[str]:
    if not (work.steps and (sample := work.steps.sample)):
        return
    if isinstance(sample, AssumedSample):
        what = "two documents" if sample.documents > sample.global_batch_size else "one document"
        yield (
            f"The data is not prepared, so this plan assumes that each sequence is {what} of "
            f"{sample.bounds.longest_document:,} tokens, and that nothing is shared. Run "
            "`stagewise prepare` with the same overrides, and plan again."
        )
    ratio = sample.document_tokens / max(1, sample.distinct_tokens)
    if (why := work.model.why_unshared) and ratio > _MUCH_SHARED:
        joined = (
            " data.turns=joined is cheaper: it makes one document of each chat, and so trains "
            "earlier turns in the form that the template gives them in the history."
        )
        has_turns = sample.has_split_chats and loss_of(work.config.loss).example == "documents"
        yield (
            f"This model cannot share prefixes, because {why}. So a step computes {ratio:.1f} "
            f"times its distinct tokens.{joined * has_turns}"
        )
    elif (why := work.model.why_no_trunks) and sample.shares and ratio > _MUCH_SHARED:
        yield f"This model shares prefixes only inside each microbatch, because {why}."


def crossing(tp: int, node: int) -> str:
    return (
        f"mesh.tp={tp} crosses nodes of {node} device{'s' * (node > 1)}, so every layer waits for "
        f"the network. Use a mesh.tp that divides {node}."
    )


def no_fit(plan: Plan, remedy: str) -> str:
    number = plan.fullest
    stage = plan.stages[plan.fullest]
    budget = budget_override([own.budget_gib for own in plan.stages], 4)
    state = stage.memory_gib - stage.activations_gib
    return (
        f"Nothing fits in {budget}. At best, stage {number} needs "
        f"{size(stage.memory_gib)} ({size(state)} for weights, gradients and optimizer state), "
        f"which is {size(stage.memory_gib - stage.budget_gib)} too much. "
        f"The smallest change that fits: {remedy}"
    )
