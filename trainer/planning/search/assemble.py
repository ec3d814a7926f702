"""Turns the winner of the search into a checked Plan."""

from dataclasses import replace
from math import ceil
from statistics import fmean

from trainer.config.keys import show
from trainer.planning.costs.analytic import tree_flops
from trainer.planning.hardware import GIB, unlike_stages
from trainer.planning.plan import Layout, Plan, Prediction, StagePlan
from trainer.planning.search.options import batch_overrides, budget_override, mesh_overrides
from trainer.planning.search.trial import Candidate
from trainer.schedule.checker import check
from trainer.schedule.simulator import peak_stash


def assemble(candidate: Candidate) -> Plan:
    """The candidate must have its buffers counted."""
    trial = candidate.trial
    work = candidate.trial.workload
    assert trial.programs
    check(trial.schedule, trial.programs)
    stashes = (candidate.loads[stage].stashes[n] for stage, n in trial.slots)
    total = work.global_batch_size(trial.schedule.microbatches)
    layout = Layout(
        work.mesh,
        trial.schedule,
        trial.programs,
        candidate.bounds,
        tuple(mode for stash in stashes for mode in stash.recompute),
        ceil(total / (work.mesh.dp * trial.schedule.microbatches)),
        work.state.zero,
        work.batch.compiled,
        candidate.costs,
        trial.transfer_s,
        global_batch_size=total,
        batching=work.steps.batching if work.steps else None,
        slices=work.slices.lengths if work.slices else (),
    )
    cuts = tuple(map(work.model.cut, candidate.bounds[1:-1]))
    stages = _stages(candidate, layout)
    return Plan(
        layout=layout,
        cuts=cuts,
        costs="emulated" if work.emulated else work.source,
        unit_costs=work.units,
        chunk_costs=candidate.costs,
        transfer_s=trial.transfer_s,
        fitted=trial.fitted,
        budget_gib=min(work.budgets) / GIB,
        stages=stages,
        predicted=_prediction(candidate, layout, stages),
        pins=_pins(candidate, layout, cuts),
        rated=work.rated,
        network=work.network,
        steps=replace(work.steps.sizes, stretch=trial.stretch) if work.steps else None,
    )


def _stages(candidate: Candidate, layout: Layout) -> tuple[StagePlan, ...]:
    units = candidate.trial.workload.model.units
    span_s = max(candidate.ends_s)
    stages = []
    budgets = candidate.trial.workload.budgets
    for load, chunks, stash, budget in zip(
        candidate.loads, candidate.trial.chunks, peak_stash(layout.schedule), budgets, strict=True
    ):
        params = {p.name: p.numel for c in chunks for n in layout.units(c) for p in units[n].params}
        busy_s = load.work_s * layout.schedule.microbatches
        stages.append(
            StagePlan(
                params=sum(params.values()),
                memory_gib=load.peak_bytes / GIB,
                weights_gib=load.state.weights / GIB,
                gradients_gib=load.state.gradients / GIB,
                optimizer_gib=load.state.optimizer / GIB,
                activations_gib=(load.peak_bytes - sum(load.state)) / GIB,
                peak_stash=stash,
                utilization=min(1.0, busy_s / span_s) if span_s else 1.0,
                work_s=load.work_s,
                recompute_s=sum(own.extra_s for own in load.stashes),
                reduce_s=load.reduce_s,
                optimizer_s=load.optimizer_s,
                budget_gib=budget / GIB,
            )
        )
    return tuple(stages)


def _prediction(candidate: Candidate, layout: Layout, stages: tuple[StagePlan, ...]) -> Prediction:
    config = candidate.trial.workload.config
    model = candidate.trial.workload.model
    step_s = candidate.step_s
    devices = layout.mesh.size
    tokens = candidate.trial.workload.step_tokens(layout.schedule.microbatches)
    tokens_per_s = tokens / step_s if step_s else 0.0
    passes = 2 if config.lora.rank else 3  # frozen weights need no gradient
    flops = sum(unit.block.flops(config.data.seq_len) for unit in model.units)
    if steps := candidate.trial.workload.steps:
        runs = layout.schedule.microbatches * layout.mesh.dp
        flops = runs * tree_flops(model, config.data.seq_len, steps.sizes.typical) / max(1, tokens)
    tflops = passes * flops * tokens_per_s / devices / 1e12
    peak = config.hardware.peak_tflops
    if config.hardware.stages:
        peak = fmean(own.hardware.peak_tflops or 0 for own in unlike_stages(config, layout.mesh))
    return Prediction(
        step_s=step_s,
        span_s=max(candidate.ends_s),
        idle_fraction=1 - sum(stage.utilization for stage in stages) / len(stages),
        tokens_per_s=tokens_per_s,
        tflops_per_device=tflops,
        mfu=tflops / peak if peak and tflops else None,
    )


def _pins(candidate: Candidate, layout: Layout, cuts: tuple[float, ...]) -> tuple[str, ...]:
    mesh = layout.mesh
    schedule = layout.schedule
    memory = candidate.trial.workload.config.memory
    pins = list(mesh_overrides(mesh, candidate.trial.workload.model))
    pins += [f"schedule={schedule.name}", f"schedule.chunks={schedule.chunks}"]
    pins += batch_overrides(candidate.trial.workload.config, candidate.trial.workload.model, layout)
    if cuts:
        pins += ["partition=manual", f"partition.cuts={show(list(cuts))}"]
    if set(layout.recompute) == {"none"}:
        return (*pins, "memory=none")
    budget = budget_override([size / GIB for size in candidate.trial.workload.budgets], 10)
    return (*pins, f"memory={memory.kind}", *([budget] if memory.kind == "auto" else []))
