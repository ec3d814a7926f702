"""A plan at another global batch size, for the steps of train.batch_ramp."""

from collections.abc import Sequence
from dataclasses import replace

from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.planning.costs.table import UnitCost
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.plan import Plan
from trainer.planning.search.assemble import assemble
from trainer.planning.search.trial import Candidate, StageLoad, Trial
from trainer.schedule import registry
from trainer.schedule.actions import ChunkCost
from trainer.schedule.fitting import fit

_ROUNDING = 1 + 1e-9


def with_batch(config: Config, model: ModelSpec, plan: Plan, size: int) -> Plan:
    """Return the plan for a global batch of `size`, with the same cuts and recomputation.

    If `size` is one of the ramp that `plan` was made for, no stage needs more memory.
    """
    layout = plan.layout
    if size == layout.global_batch_size:
        return plan
    config = replace(config, train=replace(config.train, batch_ramp=[]))
    work = Workload.of_plan(config, model, plan, growth=size / layout.global_batch_size)
    count = work.steps.sizes.microbatches if work.steps else round(size / work.size / work.mesh.dp)
    plain = registry.resized(layout.schedule, count)
    fitted = fit(plain, plan.chunk_costs, plan.transfer_s) if plan.fitted else plain
    candidate = _candidate(plan, Trial(work, fitted, fitted=fitted != plain))
    # The search made room for the plain order only.
    if any(
        load.peak_bytes > stage.memory_gib * GIB * _ROUNDING
        for load, stage in zip(candidate.loads, plan.stages, strict=True)
    ):
        candidate = _candidate(plan, Trial(work, plain))
    return replace(assemble(candidate), costs=plan.costs)


def _candidate(plan: Plan, trial: Trial) -> Candidate:
    """Load the stages as the plan does, where the search would choose their recomputation anew."""
    layout = plan.layout
    work = trial.workload
    trial = trial.with_programs(plan.chunk_costs)
    # The typical microbatch of examples changes a little with the global batch.
    scale = _total_s(work.units) / _total_s(plan.unit_costs) if work.steps else 1.0
    loads = []
    for stage, chunks, live in zip(plan.stages, trial.chunks, trial.live, strict=True):
        units = [layout.units(chunk) for chunk in chunks]
        stashes = tuple(work.stashes.chosen(own, layout.recompute) for own in units)
        spans = [(own.start, own.stop) for own in units]
        held = work.state.held(spans)
        state = work.state.device_bytes(held)
        costs = tuple(ChunkCost(*(scale * s for s in plan.chunk_costs[chunk])) for chunk in chunks)
        activations = live.peak(stashes) + work.lent_gradient_bytes(spans)
        peak = sum(state) + max(activations, work.state.update_bytes(held))
        work_s = scale * stage.work_s
        loads.append(
            StageLoad(stashes, costs, work_s, state, peak, stage.reduce_s, stage.optimizer_s)
        )
    return Candidate(trial, layout.bounds, tuple(loads))


def _total_s(units: Sequence[UnitCost]) -> float:
    return sum(unit.whole_s for unit in units)
