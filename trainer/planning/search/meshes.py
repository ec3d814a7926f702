"""How the devices are split into pp × tp × cp × dp, and the experts among them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, product
from statistics import fmean

from trainer.config.keys import either, show
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB, network_of, require_gpus, visible_gpus
from trainer.planning.plan import Alternative
from trainer.planning.search import explain
from trainer.planning.search.joint import (
    can_beat,
    estimate_s,
    handicap,
    least_budget_bytes,
    search,
)
from trainer.planning.search.lower_bounds import arithmetic_s
from trainer.planning.search.options import (
    batch_shapes,
    divisors,
    fixed_bounds,
    mesh_overrides,
    schedules,
)
from trainer.planning.search.trial import Candidate
from trainer.planning.steps.sample import has_examples, sample_of, with_batch_settled

_CPU_STAGES = 2
_RANKED = 6
_SPARE_SEARCHES = 4  # beyond the meshes that are ranked, in case their estimates mislead
_MOST_SIZES = 8
_MOST_LENDING_SIZES = 4
_MOST_LENDING_MESHES = 3  # for examples, whose trunks are slow to lay out
_ROOMY = 0.9  # of the budget
_WORSE_COUNTS = 4  # of microbatches of examples, after which no higher one is weighed
_LEAST_CP_TOKENS = 4096  # of a sequence on each rank, where the search may divide it
_MOST_EXPERT_SPLITS = 2  # that are searched with one pp, tp, cp and dp


def smallest_workload(config: Config, model: ModelSpec, mesh: Mesh) -> Workload:
    """The workload that needs least memory. It has trunks only if it seems to need them."""
    found = []
    for lends in (False, True):
        if sizes := batch_shapes(config, model, mesh, lends):
            found.append(Workload.of_data(config, model, mesh, min(sizes), lends=lends))
            if least_budget_bytes(found[-1]) < fmean(found[-1].budgets):
                return found[-1]
    return min(found, key=least_budget_bytes)


def analytic_workloads(config: Config, model: ModelSpec, mesh: Mesh) -> list[Workload]:
    """Return a workload for each open microbatch size, except those that plainly cannot win.

    Those with trunks or slices follow the others, and each kind has its smallest size first.
    """
    plain = _without_trunks(config, model, mesh)
    if plain and plain[0].room_bytes <= 0:
        return plain
    return plain + _with_trunks(config, model, mesh)


def _without_trunks(config: Config, model: ModelSpec, mesh: Mesh) -> list[Workload]:
    if not (shapes := batch_shapes(config, model, mesh)):
        return []
    smallest, *sizes = shapes
    first = Workload.of_data(config, model, mesh, smallest)
    others: list[Workload] = []
    for size in reversed(sizes if first.room_bytes > 0 else []):
        others.insert(0, Workload.of_data(config, model, mesh, size))
        # Laying steps out is slow, most of all finely.
        if first.steps and _is_past_best(others, _WORSE_COUNTS):
            break
    return [first, *_hopeful(others, _MOST_SIZES - 1)]


def _with_trunks(config: Config, model: ModelSpec, mesh: Mesh) -> list[Workload]:
    """The smallest size is weighed only where memory may be short."""
    if not (shapes := batch_shapes(config, model, mesh, True)):
        return []
    sizes = list(shapes)
    found: list[Workload] = []
    while sizes and not (found and _is_past_best(found, 2 if found[0].steps else 1)):
        found.insert(0, Workload.of_data(config, model, mesh, sizes.pop(), lends=True))
    hopeful = _hopeful(found, _MOST_LENDING_SIZES)
    if least_budget_bytes(hopeful[0]) < _ROOMY * fmean(hopeful[0].budgets):
        return hopeful
    smallest = Workload.of_data(config, model, mesh, sizes[0], lends=True) if sizes else found[0]
    return [smallest, *(work for work in hopeful if work is not smallest)]


def _hopeful(workloads: list[Workload], count: int) -> list[Workload]:
    best = sorted(workloads, key=lambda work: estimate_s([work]))[:count]
    return [work for work in workloads if work in best]


def _is_past_best(workloads: list[Workload], count: int) -> bool:
    """Whether the first few, which have the most microbatches, are all slower than a later one."""
    times_s = [estimate_s([work]) for work in workloads]
    return min(times_s[:count]) > min(times_s[count:], default=math.inf)


def check_layout(config: Config, model: ModelSpec, mesh: Mesh) -> None:
    """Refuse a mesh that the model, the batch or the cuts cannot be laid on."""
    if reason := _against_tp(model, mesh.tp):
        allowed = [str(tp) for tp in range(1, 65) if not _against_tp(model, tp)]
        raise InputError(f"mesh.tp={mesh.tp} {reason}. Use mesh.tp={either(allowed)}.")
    if reason := _against_cp(model, mesh.cp, mesh.tp):
        allowed = [str(cp) for cp in range(1, 65) if not _against_cp(model, cp, mesh.tp)]
        raise InputError(f"mesh.cp={mesh.cp} {reason}. Use mesh.cp={either(allowed)}.")
    if not has_examples(config, model):  # their microbatches are rounded to suit the mesh
        _check_tokens(config.data.seq_len, mesh, model)
    _check_experts(model, mesh)
    _check_stage_lists(config, mesh)
    for lends in (False, True):
        batch_shapes(config, model, mesh, lends)
    fixed_bounds(config, model, range(schedules(config, model, mesh)[0][1] * mesh.pp))


def _against_tp(model: ModelSpec, tp: int) -> str | None:
    return next(filter(None, (block.against_tp(tp) for block in model.blocks.values())), None)


def _against_cp(model: ModelSpec, cp: int, tp: int) -> str | None:
    return next(filter(None, (block.against_cp(cp, tp) for block in model.blocks.values())), None)


def _check_tokens(seq_len: int, mesh: Mesh, model: ModelSpec) -> None:
    parts = {"tp": mesh.tp if mesh.sequence_parallel else 1, "cp": mesh.cp}
    if seq_len % (count := math.prod(parts.values())) == 0:
        return
    factors = [f"mesh.{axis}={n}" for axis, n in parts.items() if n > 1]
    needs = "context parallelism" if seq_len % mesh.cp else "sequence parallelism"
    can_gather = not (seq_len % mesh.cp or model.experts)
    raise InputError(
        f"{' × '.join(factors)} does not divide data.seq_len={seq_len}, as {needs} needs. "
        f"Use data.seq_len={math.ceil(seq_len / count) * count}"
        f"{' or mesh.sequence_parallel=false' * can_gather}."
    )


def _check_experts(model: ModelSpec, mesh: Mesh) -> None:
    if not model.experts:
        if mesh.ep > 1:
            raise InputError(
                f"mesh.ep={mesh.ep} divides a layer's experts, and this model has none that can "
                "be divided. Leave mesh.ep out."
            )
        return
    if mesh.tp > 1 and not mesh.sequence_parallel:
        raise InputError(
            f"mesh.sequence_parallel=false does not go with mesh.tp={mesh.tp} in a mixture of "
            "experts, where each rank routes its own tokens. Leave it out, or use mesh.tp=1."
        )
    if mesh.ep not in (allowed := _expert_splits(model, mesh.stage_size)):
        what = f"the model's {model.experts} experts"
        more = ""
        if model.experts % mesh.ep == 0:
            more = f", or mesh.dp={math.lcm(mesh.stage_size, mesh.ep) // (mesh.tp * mesh.cp)}"
            what = f"the ranks of a stage, of which tp × cp × dp gives {mesh.stage_size}"
        raise InputError(
            f"mesh.ep={mesh.ep} does not divide {what}. Use mesh.ep={either(allowed)}{more}."
        )


def _check_stage_lists(config: Config, mesh: Mesh) -> None:
    lists = {
        "memory.budget_gib": config.memory.budget_gib,
        "hardware.stages": config.hardware.stages,
    }
    for key, values in lists.items():
        if values and isinstance(values, list) and len(values) != mesh.pp:
            raise InputError(
                f"{key}={show(values)} needs one value for each stage of mesh.pp={mesh.pp}. "
                f"Use mesh.pp={len(values)}, or list {mesh.pp}."
            )


def _expert_splits(model: ModelSpec, stage_size: int) -> list[int]:
    return divisors(math.gcd(model.experts or 1, stage_size))


def make_mesh(config: Config, pp: int, tp: int, dp: int, cp: int = 1, ep: int = 1) -> Mesh:
    return Mesh(pp, tp, dp, tp > 1 and config.mesh.sequence_parallel is not False, cp, ep)


def given_axes(config: Config) -> dict[str, int]:
    """The sizes that the config gives, of the axes whose product is the number of ranks."""
    return {key: n for key in ("pp", "tp", "cp", "dp") if (n := getattr(config.mesh, key))}


def product_words(given: dict[str, int]) -> tuple[str, str]:
    """The given axes as a product, and the product that the number of ranks must equal."""
    whole = "pp × tp × cp × dp" if "cp" in given else "pp × tp × dp"
    return " × ".join(f"mesh.{key}={n}" for key, n in given.items()), whole


def _devices(config: Config) -> int | None:
    """The number of devices that the mesh must fill, or None if its own keys decide."""
    hardware = config.hardware
    asked = config.mesh
    if isinstance(hardware.devices_per_node, list) and not (asked.pp and asked.dp):
        return hardware.devices or sum(hardware.devices_per_node)
    if hardware.devices or hardware.device == "cpu" or hardware.stages:
        return hardware.devices
    named = math.prod(given_axes(config).values())
    if hardware.kind == "auto" and config.launcher.kind == "local":
        require_gpus(named)
        return None if asked.pp and asked.dp else len(visible_gpus())
    node = network_of(config).largest
    return None if (asked.pp and asked.dp) or node % named else node


def possible_meshes(config: Config, model: ModelSpec) -> list[Mesh]:
    """Return the meshes that agree with the config. If none works, raise the first one's error."""
    meshes = list(_splits(config, model))
    if not meshes:
        devices = _devices(config)
        named = math.prod(given_axes(config).values())
        factors, whole = product_words(given_axes(config))
        raise InputError(
            f"{factors} does not fill hardware.devices={devices}: {whole} must equal it. "
            f"Use {named} devices, or factors of {devices} and leave mesh.dp out."
        )
    possible = []
    for mesh in meshes:
        with suppress(InputError):
            check_layout(config, model, mesh)
            possible.append(mesh)
    if not possible:
        check_layout(config, model, meshes[0])
    return possible


def _splits(config: Config, model: ModelSpec) -> Iterator[Mesh]:
    for pp, tp, dp, cp in _factors(config, model):
        eps = [1] if config.hardware.device == "cpu" else _expert_splits(model, tp * cp * dp)
        for ep in [config.mesh.ep] if config.mesh.ep else eps:
            yield make_mesh(config, pp, tp, dp, cp, ep)


def _factors(config: Config, model: ModelSpec) -> Iterator[tuple[int, int, int, int]]:
    """Yield each pp, tp, dp and cp that the config allows."""
    asked = config.mesh
    devices = _devices(config)
    cpu = config.hardware.device == "cpu"
    cp = asked.cp or 1
    if devices is None:
        yield asked.pp or (_CPU_STAGES if cpu else 1), asked.tp or 1, asked.dp or 1, cp
        return
    node = network_of(config).common
    weigh = not (asked.pp or cpu)
    weigh_tp = weigh and model.backend.supports_tp
    weigh_cp = weigh and model.backend.supports_cp and not asked.cp
    tps = [tp for tp in divisors(devices) if node % tp == 0] if weigh_tp else [1]
    if asked.pp and asked.dp:
        tps = [max(1, devices // (asked.pp * asked.dp * cp))]
    cps = context_splits(config, model, devices) if weigh_cp else [cp]
    for cp, tp in product(cps, [asked.tp] if asked.tp else tps):
        stages = [asked.pp] if asked.pp else divisors(devices)
        for pp in sorted(stages, key=lambda pp: pp < _CPU_STAGES):
            dp, left = divmod(devices, pp * tp * cp)
            if dp and not left and asked.dp in (None, dp):
                yield pp, tp, dp, cp


def context_splits(config: Config, model: ModelSpec, devices: int) -> list[int]:
    """The values of mesh.cp that are worth weighing on so many devices."""
    sample = sample_of(config, model, config.mesh.dp or 1)
    longest = sample.bounds.longest_document if sample else config.data.seq_len
    most = max(1, longest // _LEAST_CP_TOKENS)
    return [cp for cp in divisors(devices) if cp <= most]


def _promising(config: Config, model: ModelSpec, meshes: list[Mesh]) -> list[Mesh]:
    """Of meshes that differ only in ep, keep the few that are estimated to be fastest."""

    def step_s(mesh: Mesh) -> float:
        return estimate_s([smallest_workload(config, model, mesh)])

    kept = []
    for _, group in groupby(meshes, key=lambda mesh: replace(mesh, ep=1)):
        alike = list(group)[::-1]  # where none seems to fit, the largest ep needs least memory
        if len(alike) > _MOST_EXPERT_SPLITS:
            alike.sort(key=step_s)
        kept += alike[:_MOST_EXPERT_SPLITS][::-1]
    return kept


def _workloads_by_mesh(
    config: Config, model: ModelSpec, batches: dict[Mesh, int]
) -> dict[Mesh, list[Workload]]:
    """Trunks and slices are weighed on the meshes that they could make the fastest."""
    found = {mesh: _without_trunks(config, model, mesh) for mesh in batches}
    plain = {mesh: own for mesh, own in found.items() if own}
    whole_s = {mesh: estimate_s(own) / batches[mesh] for mesh, own in plain.items()}
    best_s = min(whole_s.values(), default=math.inf)
    least_s = {mesh: min(map(arithmetic_s, own)) / batches[mesh] for mesh, own in plain.items()}
    hopeful = [mesh for mesh in plain if least_s[mesh] < best_s and plain[mesh][0].room_bytes > 0]
    if best_s < math.inf and has_examples(config, model):
        hopeful = [mesh for mesh in hopeful if batch_shapes(config, model, mesh, True)]
        # With trunks, a step should lie between these two. Recomputing all adds at most a half.
        hopeful.sort(key=lambda mesh: least_s[mesh] + min(whole_s[mesh], 1.5 * least_s[mesh]))
        del hopeful[_MOST_LENDING_MESHES:]
    for mesh in (*hopeful, *(mesh for mesh in batches if mesh not in plain)):
        found[mesh] += _with_trunks(config, model, mesh)
    return found


def rank_meshes(
    config: Config, model: ModelSpec, meshes: list[Mesh], count: int = _RANKED
) -> list[tuple[Mesh, Alternative]]:
    """Return the best few meshes that fit, ranked by their analytic time per sequence."""
    meshes = _promising(config, model, meshes)
    batches = {
        mesh: with_batch_settled(config, model, mesh.dp).train.global_batch_size or 1
        for mesh in meshes
    }
    workloads = _workloads_by_mesh(config, model, batches)
    best: dict[Mesh, Candidate] = {}
    for mesh in sorted(meshes, key=lambda mesh: estimate_s(workloads[mesh]) / batches[mesh]):
        if len(best) == count + _SPARE_SEARCHES:
            break
        times = sorted(found.step_s / batches[other] for other, found in best.items())
        last_s = times[count - 1] * batches[mesh] if len(times) >= count else math.inf
        if not can_beat(workloads[mesh], last_s):
            continue
        if not (found := search(workloads[mesh], rough=True).winner).excess_bytes:
            best[mesh] = found

    def merit(mesh: Mesh) -> float:
        return best[mesh].step_s * handicap(best[mesh].trial.workload) / batches[mesh]

    ranked = sorted(best, key=merit)[:count]
    rows = []
    for mesh in ranked:
        found = best[mesh]
        ratio = batches[ranked[0]] / batches[mesh]
        verdict = "chosen" if mesh == ranked[0] else explain.lost_by(found, best[ranked[0]], ratio)
        overrides = (*mesh_overrides(mesh, model), f"schedule={found.trial.schedule.name}")
        rows.append((mesh, Alternative(overrides, found.step_s, found.peak_bytes / GIB, verdict)))
    return rows
