"""How the devices are split into pp × tp × dp."""

import math
from collections.abc import Iterator
from contextlib import suppress

from trainer.config.batch import resolve_batch
from trainer.config.keys import either
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning import explain
from trainer.planning.hardware import GIB, require_gpus, visible_gpus, with_rates
from trainer.planning.options import batch_shapes, divisors, fixed_bounds, schedules
from trainer.planning.plan import Alternative
from trainer.planning.search import can_beat, estimate_s, search
from trainer.planning.trial import Candidate
from trainer.planning.workload import Workload

_CPU_STAGES = 2
_RANKED = 6
_MOST_SIZES = 8


def analytic_workloads(config: Config, model: ModelSpec, mesh: Mesh) -> list[Workload]:
    """Return a workload for each open microbatch size, except those that plainly cannot win."""
    workloads = [Workload(config, model, mesh, size) for size in batch_shapes(config, model, mesh)]
    hopeful = sorted(workloads[1:], key=lambda work: estimate_s([work]))[: _MOST_SIZES - 1]
    return [work for work in workloads if work is workloads[0] or work in hopeful]


def check_layout(config: Config, model: ModelSpec, mesh: Mesh) -> None:
    """Refuse a mesh that the model, the batch or the cuts cannot be laid on."""
    if reason := _against_tp(config, model, mesh.tp):
        allowed = [str(tp) for tp in range(1, 65) if not _against_tp(config, model, tp)]
        raise InputError(f"mesh.tp={mesh.tp} {reason}. Use mesh.tp={either(allowed)}.")
    if mesh.sequence_parallel and config.data.seq_len % mesh.tp:
        raise InputError(
            f"mesh.tp={mesh.tp} does not divide data.seq_len={config.data.seq_len}, as sequence "
            f"parallelism needs. Use data.seq_len={-(-config.data.seq_len // mesh.tp) * mesh.tp} "
            "or mesh.sequence_parallel=false."
        )
    batch_shapes(config, model, mesh)
    fixed_bounds(config, model, range(schedules(config, model, mesh)[0][1] * mesh.pp))


def _against_tp(config: Config, model: ModelSpec, tp: int) -> str | None:
    if model.kind == "custom" and tp > 1:
        return "needs a sharding table, which model=custom lacks"
    return next(filter(None, (block.against_tp(tp) for block in model.blocks.values())), None)


def make_mesh(config: Config, pp: int, tp: int, dp: int) -> Mesh:
    return Mesh(pp, tp, dp, tp > 1 and config.mesh.sequence_parallel is not False)


def _devices(config: Config) -> int | None:
    """The number of devices that the mesh must fill, or None if its own keys decide."""
    hardware, asked = config.hardware, config.mesh
    if hardware.devices or hardware.device == "cpu":
        return hardware.devices
    named = (asked.pp or 1) * (asked.tp or 1) * (asked.dp or 1)
    if hardware.kind == "auto" and config.launcher.kind == "local":
        require_gpus(named)
        return None if asked.pp and asked.dp else len(visible_gpus())
    node = with_rates(config).devices_per_node or 1
    return None if (asked.pp and asked.dp) or node % named else node


def possible_meshes(config: Config, model: ModelSpec) -> list[Mesh]:
    """Return the meshes that agree with the config. If none works, raise the first one's error."""
    meshes = list(_splits(config, model))
    if not meshes:
        asked = {key: n for key in ("pp", "tp", "dp") if (n := getattr(config.mesh, key))}
        devices, named = _devices(config), math.prod(asked.values())
        raise InputError(
            f"{' × '.join(f'mesh.{key}={n}' for key, n in asked.items())} does not fill "
            f"hardware.devices={devices}: pp × tp × dp must equal it. Use {named} devices, or "
            f"factors of {devices} and leave mesh.dp out."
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
    asked, devices = config.mesh, _devices(config)
    cpu = config.hardware.device == "cpu"
    if devices is None:
        pp = asked.pp or (_CPU_STAGES if cpu else 1)
        yield make_mesh(config, pp, asked.tp or 1, asked.dp or 1)
        return
    node = with_rates(config).devices_per_node or 1
    weigh_tp = not (asked.pp or cpu) and model.architecture
    tps = [tp for tp in divisors(devices) if node % tp == 0] if weigh_tp else [1]
    if asked.pp and asked.dp:
        tps = [max(1, devices // (asked.pp * asked.dp))]
    for tp in [asked.tp] if asked.tp else tps:
        stages = [asked.pp] if asked.pp else divisors(devices)
        for pp in sorted(stages, key=lambda pp: pp < _CPU_STAGES):
            dp, left = divmod(devices, pp * tp)
            if dp and not left and asked.dp in (None, dp):
                yield make_mesh(config, pp, tp, dp)


def rank_meshes(
    config: Config, model: ModelSpec, meshes: list[Mesh]
) -> list[tuple[Mesh, Alternative]]:
    """Return the best few meshes that fit, ranked by their analytic time per sequence."""
    workloads = {mesh: analytic_workloads(config, model, mesh) for mesh in meshes}
    batches = {mesh: resolve_batch(config, mesh.dp).train.global_batch_size or 1 for mesh in meshes}
    best: dict[Mesh, Candidate] = {}
    for mesh in sorted(meshes, key=lambda mesh: estimate_s(workloads[mesh]) / batches[mesh]):
        times = sorted(found.step_s / batches[other] for other, found in best.items())
        last_s = times[_RANKED - 1] * batches[mesh] if len(times) >= _RANKED else math.inf
        if not can_beat(workloads[mesh], last_s):
            continue
        if not (found := search(workloads[mesh], rough=True).winner).excess_bytes:
            best[mesh] = found
    ranked = sorted(best, key=lambda mesh: best[mesh].step_s / batches[mesh])[:_RANKED]
    rows = []
    for mesh in ranked:
        found, ratio = best[mesh], batches[ranked[0]] / batches[mesh]
        verdict = "chosen" if mesh == ranked[0] else explain.lost_by(found, best[ranked[0]], ratio)
        overrides = (*mesh.overrides(), f"schedule={found.trial.schedule.name}")
        rows.append((mesh, Alternative(overrides, found.step_s, found.peak_bytes / GIB, verdict)))
    return rows
