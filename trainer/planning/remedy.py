"""The smallest change to a config that makes it fit in memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer.config.batch import resolve_batch
from trainer.config.keys import show
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.hardware import with_rates
from trainer.planning.meshes import check_layout, make_mesh
from trainer.planning.options import batch_shapes, divisors
from trainer.planning.rates import value_bytes
from trainer.planning.search import estimate_s, fits
from trainer.planning.workload import Workload

Overrides = dict[str, Any]  # by config key

_TP = (2, 4, 8)
_MOST_GROWTH = 1024


def smallest_change(config: Config, model: ModelSpec, mesh: Mesh) -> list[str] | None:
    """Overrides to append to the command, if any help. The global batch is never changed."""
    config = resolve_batch(config, mesh.dp)
    for change in _changes(config, model, mesh):
        with suppress(InputError):
            if fits(_workload(config, model, mesh, change)):
                for key in _loosenings(config, mesh):  # keep only those that are needed
                    fewer = {k: v for k, v in change.items() if k not in key}
                    with suppress(InputError):
                        if fewer != change and fits(_workload(config, model, mesh, fewer)):
                            change = fewer
                return [f"{k.removesuffix('.kind')}={show(v)}" for k, v in change.items()]
    return None


def _workload(config: Config, model: ModelSpec, mesh: Mesh, change: Overrides) -> Workload:
    for key, value in change.items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    pp, tp, dp = (change.get(f"mesh.{key}", getattr(mesh, key)) for key in ("pp", "tp", "dp"))
    mesh = make_mesh(config, pp, tp, dp, mesh.cp, mesh.ep)
    check_layout(config, model, mesh)
    return Workload(config, model, mesh, min(batch_shapes(config, model, mesh)))


def _loosenings(config: Config, mesh: Mesh) -> list[Overrides]:
    """What the user fixed and the planner could choose, the least intrusive first."""
    train, schedule = config.train, config.schedule
    found: list[Overrides] = []
    if config.memory.zero == 0 and mesh.dp > 1:
        found.append({"memory.zero": 1})
    if config.memory.kind != "auto":
        found.append({"memory.kind": "auto"})
    if (train.micro_batch_size or 1) > 1:
        found.append(_smallest_microbatches(config, mesh.dp))
    if config.partition.kind in ("uniform", "manual"):
        found.append(
            {"partition.kind": "profile"} | _unset("partition.cuts", config.partition.cuts)
        )
    if schedule.kind not in ("auto", "1f1b") or (schedule.chunks or 1) > 1:
        found.append({"schedule.kind": "auto"} | _unset("schedule.chunks", schedule.chunks))
    return found


def _unset(key: str, value: object) -> Overrides:
    return {} if value is None else {key: None}


def _smallest_microbatches(config: Config, dp: int) -> Overrides:
    total = config.train.global_batch_size
    assert total
    return {"train.micro_batch_size": 1, "schedule.microbatches": total // dp}


def _changes(config: Config, model: ModelSpec, mesh: Mesh) -> Iterator[Overrides]:
    loosenings = _loosenings(config, mesh)
    yield {}
    yield from loosenings
    loose = {key: value for change in loosenings for key, value in change.items()}
    if len(loosenings) > 1:
        yield loose
    if config.hardware.device == "cpu" and not config.memory.budget_gib:
        return  # more ranks would share the same memory
    if value_bytes(config) == 4 and config.hardware.device == "cuda":
        yield loose | {"train.precision": "bf16"}
    total = config.train.global_batch_size or 1
    for devices in _device_counts(mesh.size, with_rates(config).devices_per_node or 1):
        grown, hopeful = devices > mesh.size, []
        splits = [
            (devices // (tp * dp), tp, dp)
            for dp in reversed(divisors(mesh.dp))
            for tp in sorted({mesh.tp, *(_TP if model.architecture else ())})
            if tp >= mesh.tp and devices % (tp * dp) == 0 and (grown or dp < mesh.dp)
        ]
        for pp, tp, dp in splits:
            change = {"mesh.pp": pp, "mesh.tp": tp, "mesh.dp": dp}
            change |= {"hardware.devices": devices} if grown else {}
            if tp > mesh.tp == 1:
                change["mesh.sequence_parallel"] = config.data.seq_len % tp == 0
            if dp != mesh.dp and config.train.micro_batch_size:
                change |= {"train.global_batch_size": total} | _smallest_microbatches(config, dp)
            with suppress(InputError):
                # The estimate is quick, and spares the search the meshes that are far too small.
                step_s = estimate_s([_workload(config, model, mesh, loose | change)])
                if step_s < math.inf:
                    hopeful.append((step_s, loose | change))
        yield from (change for _, change in sorted(hopeful, key=lambda pair: pair[0]))


def _device_counts(devices: int, node: int) -> Iterator[int]:
    """Count up by single devices within a node, then by whole nodes, about a quarter at a time."""
    most = devices * _MOST_GROWTH
    while devices <= most:
        yield devices
        nodes = devices // node
        devices = node * (nodes + max(1, nodes // 4)) if nodes else devices + 1
