"""A plan at another global batch size, for the steps of train.batch_ramp."""

from dataclasses import replace

from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.plan import Plan
from trainer.planning.search.assemble import assemble
from trainer.planning.search.trial import Candidate, StageLoad, Trial
from trainer.schedule import registry

_ROUNDING = 1 + 1e-9


def with_batch(config: Config, model: ModelSpec, plan: Plan, size: int) -> Plan:
    """Return the plan for a global batch of `size`, with the same cuts and recomputation."""
    layout = plan.layout
    return with_microbatches(config, model, plan, size // layout.micro_batch_size // layout.mesh.dp)


def with_microbatches(config: Config, model: ModelSpec, plan: Plan, count: int) -> Plan:
    """Return the plan with `count` microbatches, and the same cuts, recomputation and times.

    If `count` belongs to a size of the ramp that `plan` was made for, no stage needs more memory.
    """
    old = plan.layout.schedule
    if count == old.microbatches:
        return plan
    config = replace(config, train=replace(config.train, batch_ramp=[]))
    work = Workload.of_plan(config, model, plan)
    shape = old.name, old.stages, count, old.chunks
    plain = registry.build(*shape)
    fitted = registry.build(*shape, plan.chunk_costs, plan.transfer_s) if plan.fitted else plain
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
    loads = []
    for stage, chunks, live in zip(plan.stages, trial.chunks, trial.live, strict=True):
        units = [layout.units(chunk) for chunk in chunks]
        stashes = tuple(work.stashes.chosen(own, layout.recompute) for own in units)
        state = work.state.device_bytes(work.state.held([(own.start, own.stop) for own in units]))
        costs = tuple(plan.chunk_costs[chunk] for chunk in chunks)
        peak = sum(state) + live.peak(stashes)
        loads.append(
            StageLoad(stashes, costs, stage.work_s, state, peak, stage.reduce_s, stage.optimizer_s)
        )
    return Candidate(trial, layout.bounds, tuple(loads))
