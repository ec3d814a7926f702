"""What the rest of Stagewise asks of planning."""

import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import takewhile

from trainer.config.batch import with_default_batch
from trainer.config.fields import Affects
from trainer.config.keys import affecting
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.garbage import collection_paused
from trainer.models.backends import configured_backend
from trainer.models.units import ModelSpec
from trainer.planning.bill import with_bill
from trainer.planning.costs.measured import from_run
from trainer.planning.costs.rates import value_bytes
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import host_memory_gib, is_present, resolve_hardware
from trainer.planning.memory.hosts import check_offload
from trainer.planning.plan import Alternative, Plan
from trainer.planning.ramp import with_batch as with_batch
from trainer.planning.remedy import (
    MemoryRemedy,
    changed,
    other_changes,
    shorter_documents,
    smallest_change,
    words,
)
from trainer.planning.search import explain
from trainer.planning.search.assemble import assemble
from trainer.planning.search.joint import LEAST_LENDING_GAIN, by_lending, estimate_s, fits, search
from trainer.planning.search.meshes import (
    analytic_workloads,
    check_layout,
    possible_meshes,
    rank_meshes,
    smallest_workload,
)
from trainer.planning.search.options import batch_shapes, budget_override, mesh_overrides
from trainer.planning.steps.sample import forget_data as forget_data
from trainer.planning.steps.sample import sample_of
from trainer.planning.steps.sample import with_batch_settled as with_batch_settled

_PROFILED_SIZES = 4
_CLOSE = 1.2  # estimates within this factor do not tell whether trunks pay
_AFTER_RUNNING_OUT = 0.8  # of the memory that was predicted for the stage

# `plan` asks for the ranking twice: to choose the mesh, and to show the others.
_last_ranking: dict[object, list[tuple[Mesh, Alternative]]] = {}


class DoesNotFit(InputError):
    def __init__(
        self, message: str, plan: Plan | None = None, remedy: MemoryRemedy | None = None
    ) -> None:
        super().__init__(message)
        self.plan = plan  # the smallest layout
        self.remedy = remedy


def _ranking(config: Config, model: ModelSpec) -> list[tuple[Mesh, Alternative]]:
    meshes = possible_meshes(config, model)
    if len(meshes) == 1 or config.hardware.device == "cpu":
        return []
    # The meshes, the model and the value size stand for the keys that preflight fills in.
    of_model = "model.backend", "model.revision", "model.router_loss"
    settled = dict.fromkeys(("hardware.devices", "train.precision", *of_model))
    inputs = affecting(config, Affects.PLAN) | settled
    sample = sample_of(config, model, meshes[0].dp)
    key = repr((meshes, model, value_bytes(config), inputs)), sample
    if key not in _last_ranking:
        _last_ranking.clear()
        _last_ranking[key] = rank_meshes(config, model, meshes)
    return _last_ranking[key]


@collection_paused()
def choose_mesh(config: Config, model: ModelSpec) -> Mesh:
    config = with_default_batch(resolve_hardware(config))
    if ranking := _ranking(config, model):
        return ranking[0][0]
    return _fallback(config, possible_meshes(config, model))


def _fallback(config: Config, meshes: list[Mesh]) -> Mesh:
    """If no mesh fits, `precheck` says so of the one that divides the model most."""
    most_divided = max(meshes, key=lambda mesh: (mesh.pp * mesh.tp, mesh.tp, mesh.ep, mesh.cp))
    return meshes[0] if config.hardware.device == "cpu" else most_divided


@collection_paused()
def precheck(config: Config, model: ModelSpec) -> None:
    """Refuse a layout that cannot work or fit."""
    config, mesh = resolve_hardware(config), Mesh.of(config.mesh)
    check_layout(config, model, mesh)
    check_offload(config, model, mesh, host_memory_gib(config))
    if config.partition.from_run:
        _workloads(config, model, {})
    if not fits(smallest_workload(config, model, mesh)):
        make_plan(config, model, {})


@collection_paused()
def with_other_ways(
    refusal: DoesNotFit, asked: Config, describe: Callable[[Config], ModelSpec]
) -> DoesNotFit:
    """Where no layout on these devices fits, add what else would, and how fast it would be.

    `asked` is the config before its mesh was chosen, and `describe` gives a config's model.
    """
    if refusal.remedy and not refusal.remedy.adds_devices:
        return refusal
    ways = {"more devices": refusal.remedy} if refusal.remedy else {}
    for name, change in other_changes(asked):
        with suppress(InputError):
            model = describe(config := changed(asked, change))
            meshes = possible_meshes(config, model)
            best = rank_meshes(config, model, meshes, 1) if config.hardware.device != "cpu" else []
            mesh = best[0][0] if best else _fallback(config, meshes)
            check_offload(config, model, mesh, host_memory_gib(config))
            if found := smallest_change(config, model, mesh, may_grow=False):
                ways[name] = found._replace(overrides=(*words(change), *found.overrides))
    if refusal.plan and refusal.plan.steps:
        mesh = refusal.plan.layout.mesh
        if shorter := shorter_documents(asked, describe(asked), mesh):
            ways["cutting longer chats short"] = shorter
    lines = [
        f"\n  {name}, at about {way.tokens_per_s:,.0f} tokens/s: {shlex.join(way.overrides)}"
        for name, way in ways.items()
    ]
    said = "\nEach of these would fit:" * bool(lines) + "".join(lines)
    return DoesNotFit(f"{refusal}{said}", refusal.plan, refusal.remedy)


def needs_profile(config: Config) -> bool:
    if config.partition.from_run or not configured_backend(config.model).computes:
        return False
    return config.partition.kind != "analytic" and is_present(resolve_hardware(config))


def micro_batch_sizes(config: Config, model: ModelSpec) -> list[float]:
    """Return the few microbatch sizes that are worth profiling."""
    workloads = analytic_workloads(resolve_hardware(config), model, Mesh.of(config.mesh))
    fitting = [list(takewhile(fits, group)) for group in by_lending(workloads)]
    groups = [group for group in fitting if group] or [by_lending(workloads)[-1][:1]]
    if len(groups) == 2:
        ratio = estimate_s(groups[1]) / estimate_s(groups[0])
        # Estimates leave out how uneven the microbatches of examples are, which slices mend.
        if ratio * LEAST_LENDING_GAIN > (_CLOSE if workloads[0].steps else 1):
            del groups[1]
        elif ratio * _CLOSE < 1:
            del groups[0]
    hopeful = (sorted(group, key=lambda work: estimate_s([work])) for group in groups)
    return sorted({work.size for group in hopeful for work in group[:_PROFILED_SIZES]})


def _workloads(config: Config, model: ModelSpec, profiles: dict[float, Profile]) -> list[Workload]:
    mesh = Mesh.of(config.mesh)
    sizes = [
        (n, lends) for lends in (False, True) for n in batch_shapes(config, model, mesh, lends)
    ]
    if config.partition.from_run:
        return [_as_measured(config, model, mesh, sizes)]
    profiled = [
        Workload.of_data(config, model, mesh, size, profiles[size], lends)
        for size, lends in sizes
        if size in profiles
    ]
    return profiled or analytic_workloads(config, model, mesh)


def _as_measured(
    config: Config, model: ModelSpec, mesh: Mesh, sizes: list[tuple[float, bool]]
) -> Workload:
    """The workload that is most like that of `partition.from_run`, with its times."""
    run = from_run(config, model)

    def distance(open_size: tuple[float, bool]) -> tuple[bool, float]:
        return open_size[1] != run.lends, abs(math.log(open_size[0] / run.micro_batch_size))

    size, lends = min(sizes, key=distance)
    like = Workload.of_data(config, model, mesh, size, lends=lends)
    scale = size / run.micro_batch_size if model.backend.computes else 1.0
    if steps := like.steps:  # the limit may give a typical step more microbatches than were asked
        scale *= steps.batching.microbatches / steps.sizes.microbatches
    units = [UnitCost(*(scale * time for time in astuple(unit))) for unit in run.units]
    return Workload(config, model, mesh, size, None, units, run.slowness, steps, like.slices)


@collection_paused()
def _best_plan(workloads: list[Workload]) -> Plan:
    result = search(workloads)
    winner = result.winner.with_buffers()
    if winner.excess_bytes and not result.winner.excess_bytes:
        # The search counts no transfer buffers in large layouts, so leave room for them.
        reserve = winner.excess_bytes + min(result.winner.rooms_bytes)
        budgets = workloads[0].budgets
        for work in workloads:
            work.budgets = tuple(budget - reserve for budget in budgets)
        result = search(workloads)
        for work in workloads:
            work.budgets = budgets
        winner = result.winner.with_buffers()
    return replace(
        assemble(winner),
        limit=explain.limit(winner),
        warnings=explain.warnings(workloads[0]),
        runners_up=() if winner.excess_bytes else explain.runners_up(result, winner),
    )


def make_plan(
    config: Config, model: ModelSpec, profiles: dict[float, Profile], asked: Config | None = None
) -> Plan:
    """Plan on the config's mesh, at the profiled microbatch sizes if there are any.

    `asked` is the config before its mesh was chosen. With it, the plan also ranks the meshes.
    """
    config = resolve_hardware(config)
    plan = with_bill(config, model, _best_plan(_workloads(config, model, profiles)))
    if not plan.fits:
        remedy = smallest_change(config, model, plan.layout.mesh)
        way_out = " ".join(remedy.overrides) if remedy else ""
        raise DoesNotFit(explain.no_fit(plan, way_out or _larger(config, plan)), plan, remedy)
    if asked:
        asked = with_default_batch(replace(asked, hardware=config.hardware))
        if rows := [row for _, row in _ranking(asked, model)]:
            return _with_meshes(plan, rows, model)
    return plan


def _with_meshes(plan: Plan, rows: list[Alternative], model: ModelSpec) -> Plan:
    """Runners-up name the mesh too, or else their overrides would rank the meshes anew."""
    mesh = mesh_overrides(plan.layout.mesh, model)
    chosen = Alternative(
        (*mesh, f"schedule={plan.layout.schedule.name}"),
        plan.predicted.step_s,
        max(stage.memory_gib for stage in plan.stages),
        f"chosen, at {rows[0].step_s:.3g} s in the rough search",
    )
    others = tuple(replace(row, overrides=mesh + row.overrides) for row in plan.runners_up)
    return replace(plan, meshes=(chosen, *rows[1:]), runners_up=others)


def _larger(config: Config, plan: Plan) -> str:
    needed = max(stage.memory_gib for stage in plan.stages)
    digits = 2 - math.floor(math.log10(needed))
    larger = f"memory.budget_gib={math.ceil(needed * 10**digits) / 10**digits:g}"
    gpus = " To plan for GPUs, use hardware=h100." * (config.hardware.device == "cpu")
    return f"{larger}, on devices that have that much.{gpus}"


def replan(
    config: Config,
    model: ModelSpec,
    plan: Plan,
    units: Sequence[UnitCost] | None = None,
    slowness: Sequence[float] = (),
) -> Plan:
    """Search what `config` leaves open at the plan's mesh and microbatch size, with other times.

    `slowness` is all that each stage is slower by, its kind of device included. The result keeps
    the plan's budgets, and may not fit them.

    Examples keep the plan's batching, unless `config` has another global batch or number of
    microbatches. `units` are those of the plan's typical microbatch even then.
    """
    layout = plan.layout
    growth = 1.0
    count = None
    if layout.batching:
        growth = (
            config.train.global_batch_size or layout.global_batch_size
        ) / layout.global_batch_size
        unchanged = (None, layout.batching.microbatches, layout.schedule.microbatches)
        if growth != 1 or config.schedule.microbatches not in unchanged:
            count = config.schedule.microbatches
    return _best_plan([Workload.of_plan(config, model, plan, units, slowness, growth, count)])


def suits_data(config: Config, model: ModelSpec, plan: Plan) -> bool:
    """Whether a stored plan is one for the form of today's data, and has room for all of it."""
    sample = sample_of(config, model, plan.layout.mesh.dp)
    if not (sample and plan.steps):
        return not (sample or plan.steps)
    return all(size <= getattr(plan.steps, name) for name, size in sample.bounds._asdict().items())


def memory_remedy(config: Config, model: ModelSpec, plan: Plan, stage: int) -> str:
    """A sentence with the overrides under which `stage`, which ran out, needs clearly less."""
    less_gib = float(f"{plan.stages[stage].memory_gib * _AFTER_RUNNING_OUT:.3g}")
    # Stages with the same budget have the same kind of device, and would run out as well.
    ran_out = plan.stages[stage].budget_gib
    budgets = [less_gib if own.budget_gib == ran_out else own.budget_gib for own in plan.stages]
    budget = budgets if len(set(budgets)) > 1 else less_gib
    config = changed(resolve_hardware(config), {"memory.budget_gib": budget})
    remedy = smallest_change(config, model, plan.layout.mesh)
    if remedy is None:
        key = "data.max_len" if plan.steps else "data.seq_len"
        return f"No layout of this model needs much less. Shorten {key}, or add hosts."
    overrides = shlex.join([*remedy.overrides, budget_override(budgets, 6)])
    return f"These overrides need less memory: {overrides}"
