"""The smallest change to a config that makes it fit in memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from trainer.config.keys import show
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.losses.registry import loss_of
from trainer.models.backends import configured_backend
from trainer.models.units import ModelSpec
from trainer.planning.costs.rates import value_bytes
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import network_of
from trainer.planning.search.joint import estimate_s, fits, search
from trainer.planning.search.meshes import (
    analytic_workloads,
    check_layout,
    context_splits,
    make_mesh,
    smallest_workload,
)
from trainer.planning.search.options import divisors
from trainer.planning.steps.batching import open_counts, steps_at
from trainer.planning.steps.sample import AssumedSample, has_examples, sample_of, with_batch_settled

Overrides = dict[str, Any]  # by config key

_TP = (2, 4, 8)
_MOST_GROWTH = 1024
_LORA_RANK = 16
_LEAST_MAX_LEN = 64


class MemoryRemedy(NamedTuple):
    overrides: tuple[str, ...]  # to append to the command
    adds_devices: bool
    tokens_per_s: float  # by a rough search with analytic times


def smallest_change(
    config: Config, model: ModelSpec, mesh: Mesh, may_grow: bool = True
) -> MemoryRemedy | None:
    """Return overrides under which the job fits, if any help. They keep the model and batch."""
    config = with_batch_settled(config, model, mesh.dp)
    for change in _changes(config, model, mesh):
        if "hardware.devices" in change and not may_grow:
            break
        with suppress(InputError):
            if fits(_workload(config, model, mesh, change)):
                for key in _loosenings(config, model, mesh):  # keep only those that are needed
                    fewer = {k: v for k, v in change.items() if k not in key}
                    with suppress(InputError):
                        if fewer != change and fits(_workload(config, model, mesh, fewer)):
                            change = fewer
                speed = _tokens_per_s(_workload(config, model, mesh, change))
                return MemoryRemedy(words(change), "hardware.devices" in change, speed)
    return None


def words(change: Overrides) -> tuple[str, ...]:
    return tuple(f"{key.removesuffix('.kind')}={show(value)}" for key, value in change.items())


def changed(config: Config, change: Overrides) -> Config:
    for key, value in change.items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    return config


def other_changes(config: Config) -> Iterator[tuple[str, Overrides]]:
    """The ways to need less memory on the same devices, which only the user may choose."""
    lora = config.lora
    if config.hardware.device == "cuda" and config.memory.offload == "none":
        yield "offloading", {"memory.offload": "optimizer"}
    if configured_backend(config.model).supports_lora:
        adapters = {} if lora.rank else {"lora.rank": _LORA_RANK}
        if adapters:
            yield "LoRA, which trains only adapters", adapters
        if lora.quantize == "none":
            yield "LoRA on a base rounded to 4 bits", adapters | {"lora.quantize": "nf4"}


def shorter_documents(config: Config, model: ModelSpec, mesh: Mesh) -> MemoryRemedy | None:
    """Return the largest power of two as `data.max_len` under which any examples would fit."""
    config = with_batch_settled(config, model, mesh.dp)
    sample = sample_of(config, model, mesh.dp)
    assert sample
    loose = {k: v for change in _loosenings(config, model, mesh) for k, v in change.items()}
    config = changed(config, loose)
    length = 1 << (sample.bounds.longest_document - 1).bit_length()
    while (length := length // 2) >= _LEAST_MAX_LEN:
        # Cut chats need no more than documents of that length, a microbatch each, in a step that
        # fills the pipeline.
        count = max(sample.global_batch_size, 4 * mesh.pp * mesh.dp)
        assumed = AssumedSample(count, length, sample.shares, loss_of(config.loss))
        most = open_counts(config, model, mesh, assumed)[-1]
        steps = steps_at(config, model, mesh, assumed, most)
        if fits(work := Workload(config, model, mesh, count / mesh.dp / most, steps=steps)):
            step_s = search([work], rough=True).winner.step_s
            overrides = words(loose | {"data.max_len": length})
            return MemoryRemedy(overrides, False, assumed.document_tokens / step_s)
    return None


def _tokens_per_s(work: Workload) -> float:
    config = work.config
    best = search(analytic_workloads(config, work.model, work.mesh), rough=True).winner
    tokens = best.trial.workload.step_tokens(best.trial.schedule.microbatches)
    return tokens / best.step_s if best.step_s else 0.0


def _workload(config: Config, model: ModelSpec, mesh: Mesh, change: Overrides) -> Workload:
    config = changed(config, change)
    axes = (change.get(f"mesh.{key}", getattr(mesh, key)) for key in ("pp", "tp", "dp", "cp", "ep"))
    mesh = make_mesh(config, *axes)
    check_layout(config, model, mesh)
    return smallest_workload(config, model, mesh)


def _loosenings(config: Config, model: ModelSpec, mesh: Mesh) -> list[Overrides]:
    """What the user fixed and the planner could choose, the least intrusive first."""
    train = config.train
    schedule = config.schedule
    found: list[Overrides] = []
    if config.memory.zero == 0 and mesh.axes["replicas"] > 1:
        found.append({"memory.zero": 1})
    if config.memory.kind != "auto":
        found.append({"memory.kind": "auto"})
    has_rows = not has_examples(config, model)
    if has_rows and (train.micro_batch_size or 1) > 1:
        found.append(_smallest_microbatches(config, mesh.dp))
    is_given = schedule.microbatches or train.micro_batch_tokens or schedule.open_trunks is not None
    if is_given if model.can_lend else schedule.microbatches and not has_rows:
        found.append(_open_batching(config))
    if config.partition.kind in ("uniform", "manual"):
        found.append(
            {"partition.kind": "profile"} | _unset("partition.cuts", config.partition.cuts)
        )
    if schedule.kind not in ("auto", "1f1b") or (schedule.chunks or 1) > 1:
        found.append({"schedule.kind": "auto"} | _unset("schedule.chunks", schedule.chunks))
    return found


def _unset(key: str, value: object) -> Overrides:
    return {} if value is None else {key: None}


def _open_batching(config: Config) -> Overrides:
    """A fixed number of microbatches must have room for the largest step, and is not sliced."""
    train = config.train
    return (
        {"schedule.microbatches": None}
        | _unset("train.micro_batch_size", train.micro_batch_size)
        | _unset("train.micro_batch_tokens", train.micro_batch_tokens)
        | _unset("schedule.open_trunks", config.schedule.open_trunks)
        | {"train.global_batch_size": train.global_batch_size}
    )


def _smallest_microbatches(config: Config, dp: int) -> Overrides:
    total = config.train.global_batch_size
    assert total
    return {"train.micro_batch_size": 1, "schedule.microbatches": total // dp}


def _changes(config: Config, model: ModelSpec, mesh: Mesh) -> Iterator[Overrides]:
    loosenings = _loosenings(config, model, mesh)
    yield {}
    yield from loosenings
    loose = {key: value for change in loosenings for key, value in change.items()}
    if len(loosenings) > 1:
        yield loose
    if config.hardware.device == "cpu" and not config.memory.budget_gib:
        return  # more ranks would share the same memory
    if value_bytes(config) == 4 and config.hardware.device == "cuda":
        yield loose | {"train.precision": "bf16"}
    if mesh.ep < (most := math.gcd(model.experts or 1, mesh.stage_size)):
        yield loose | {"mesh.ep": most}
    total = config.train.global_batch_size or 1
    has_rows = not has_examples(config, model)
    node = network_of(config).common
    for devices in _device_counts(mesh.size, node):
        grown = devices > mesh.size
        hopeful = []
        for pp, tp, dp, cp in _finer_splits(config, model, mesh, devices, node):
            change = {"mesh.pp": pp, "mesh.tp": tp, "mesh.dp": dp}
            change |= {"mesh.cp": cp} if cp > 1 else {}
            if model.experts:
                change["mesh.ep"] = math.gcd(model.experts, tp * cp * dp)
            change |= {"hardware.devices": devices} if grown else {}
            if tp > mesh.tp == 1:
                change["mesh.sequence_parallel"] = not (
                    has_rows and config.data.seq_len % (tp * cp)
                )
            if dp != mesh.dp and has_rows and config.train.micro_batch_size and not model.can_lend:
                change |= {"train.global_batch_size": total} | _smallest_microbatches(config, dp)
            with suppress(InputError):
                # The estimate is quick, and spares the search the meshes that are far too small.
                step_s = estimate_s([_workload(config, model, mesh, loose | change)])
                if step_s < math.inf:
                    hopeful.append((step_s, loose | change))
        yield from (change for _, change in sorted(hopeful, key=lambda pair: pair[0]))


def _finer_splits(
    config: Config, model: ModelSpec, mesh: Mesh, devices: int, node: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield each pp, tp, dp and cp on so many devices that divides the work more than `mesh`."""
    tps = [mesh.tp]
    cps = [mesh.cp]
    if model.backend.supports_tp:
        tps += [tp for tp in _TP if tp > mesh.tp and node % tp == 0]
    if model.backend.supports_cp and config.hardware.device == "cuda":
        cps += [cp for cp in context_splits(config, model, devices) if cp > mesh.cp]
    dps = divisors(mesh.dp)[::-1]
    # A mixture's replicas divide its experts, so more of them can need less memory.
    dps += [dp for dp in divisors(math.gcd(model.experts or 1, node)) if dp > mesh.dp]
    for cp, dp, tp in product(cps, dps, tps):
        pp, left = divmod(devices, tp * cp * dp)
        if not left and (devices > mesh.size or dp != mesh.dp or cp > mesh.cp):
            yield pp, tp, dp, cp


def _device_counts(devices: int, node: int) -> list[int]:
    """Count up by single devices within a node, then by whole nodes, about a quarter at a time.

    Each doubling of the devices is among the counts too, since only those suit a large cp.
    """
    most = devices * _MOST_GROWTH
    counts = {devices << n for n in range(_MOST_GROWTH.bit_length())}
    while devices <= most:
        counts.add(devices)
        nodes = devices // node
        devices = node * (nodes + max(1, nodes // 4)) if nodes else devices + 1
    return sorted(counts)
