"""Decides which ranks profile and under what load, and joins their results by kind of device."""

import json
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
import torch

from trainer import __version__, console
from trainer.checkpoint.collective_io import on_all, on_first
from trainer.config.cache import cache_dir
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.sequences import Sequences
from trainer.data.tree.microbatch import TokenTree
from trainer.data.tree.rows import row_slices
from trainer.engine.devices import require_precision, usable_gpu
from trainer.engine.kernels import attention_kernel, package_versions
from trainer.engine.startup import tune_process
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.nn.batch import seed_of
from trainer.parallel.world import World
from trainer.planning.costs.documents import first_rows, visible_pairs
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.costs.workload import profiled_steps, row_slices_at
from trainer.planning.hardware import GIB, resolve_hardware
from trainer.planning.memory.budget import budget_bytes
from trainer.planning.planner import micro_batch_sizes
from trainer.runs.files import write_text
from trainer.training import compiling, profiler

_PATIENCE_S = 30.0
_MOST_ON_A_HOST = 4  # CPU ranks that profile, since each holds an embedding and a head meanwhile

Profiles = dict[float, Profile]  # by microbatch size


class Device(NamedTuple):
    kind: str  # the GPU's or the processor's name
    name: str  # the GPU's UUID or the host's name, which ranks that share it have in common
    memory_gib: float | None = None  # of a GPU
    busy: int = 1  # the ranks that can compute on it at one time
    kernels: tuple[str, ...] = ()  # the attention kernel and the packages' versions


class _Task(NamedTuple):
    sizes: list[float]
    contents: profiler.Contents
    keys: list[str]  # each unit's cost key, on the rank that set the task


def settled_here(config: Config, model: ModelSpec) -> Config:
    """Decide as the ranks would whether kernels are compiled, on this host's first device."""
    place = usable_gpu(0) if config.hardware.device == "cuda" else torch.device("cpu")
    if not torch.distributed.is_initialized():  # work with the threads that a rank will get
        tune_process(Mesh.of(config.mesh).size)
    return compiling.settle(config, model, place)


def local_profiles(config: Config, model: ModelSpec) -> Profiles:
    """Profile in this process, for a job that would run on this host. See `settled_here`."""
    size = Mesh.of(config.mesh).size
    places = [torch.device("cpu")]
    if config.hardware.device == "cuda":
        is_here = config.hardware.kind == "auto" and size <= torch.cuda.device_count()
        places = [torch.device("cuda", index) for index in range(size if is_here else 1)]
    devices = [describe_device(place, size) for place in places]
    task = _task(config, model)
    kinds: dict[str, Profiles] = {}
    for place, bare in zip(places, devices, strict=True):
        if bare.kind not in kinds:
            if place.type == "cuda":
                require_precision(usable_gpu(place.index), config.train.precision)
            device = _with_kernels(bare, config, model, place)
            if not (found := _cached(config, model, task, device)):
                found = _measure(config, model, task, place, device.busy - 1)
                _store(config, model, task, device, found)
            kinds[device.kind] = found
    return by_stage(config, model, kinds, devices * (size // len(devices)))


def shared_profiles(config: Config, model: ModelSpec, world: World) -> Profiles:
    """Profile on the ranks at the same time, as they will compute. Only rank 0 gets the result."""
    world.doing("profiling")
    own = describe_device(world.device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    own = _with_kernels(own, config, model, world.device)
    devices = world.all_gather(own)
    firsts = {device.kind: device for device in reversed(devices)}
    task = on_first(world, partial(_task, config, model))
    kinds = on_first(world, lambda: {k: _cached(config, model, task, d) for k, d in firsts.items()})

    def measure() -> Profiles:
        require_precision(world.device, config.train.precision)
        turn = devices[: world.rank].count(own)
        measuring = min(own.busy, _MOST_ON_A_HOST)
        stand_ins = 0 if turn else own.busy - measuring
        found = _measure(config, model, task, world.device, stand_ins) if turn < measuring else {}
        world.doing("waiting for the other ranks to profile")
        return {size: _under(task.keys, model, profile) for size, profile in found.items()}

    # Kinds are compared with each other, so if one is missing, all are measured.
    if not all(kinds.values()) and (results := on_all(world, measure)):
        for kind, first in firsts.items():
            alike = (r for r, d in zip(results, devices, strict=True) if r and d.kind == kind)
            kinds[kind] = joined(model, list(alike))
            _store(config, model, task, first, kinds[kind])
    return by_stage(config, model, kinds, devices) if world.rank == 0 else {}


def _under(keys: list[str], model: ModelSpec, profile: Profile) -> Profile:
    """Give each unit's cost under rank 0's key, since users' modules may print otherwise there."""
    costs = (profile.units[unit.cost_key] for unit in model.units)
    return replace(profile, units=dict(zip(keys, costs, strict=True)))


def describe_device(place: torch.device, ranks_on_host: int) -> Device:
    if place.type == "cuda":
        gpu = torch.cuda.get_device_properties(place)
        return Device(gpu.name, str(gpu.uuid), gpu.total_memory / GIB)
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    kind = next((line for line in lines if line.startswith("model name")), platform.machine())
    room = max(1, len(os.sched_getaffinity(0)) // (threads := torch.get_num_threads()))
    return Device(f"{kind}, {threads} threads", platform.node(), busy=min(ranks_on_host, room))


def _with_kernels(device: Device, config: Config, model: ModelSpec, place: torch.device) -> Device:
    versions = (f"{name} {version}" for name, version in package_versions().items())
    return device._replace(kernels=(attention_kernel(config, model, place).name, *versions))


def _task(config: Config, model: ModelSpec) -> _Task:
    keys = [unit.cost_key for unit in model.units]
    sizes = micro_batch_sizes(config, model)
    config = resolve_hardware(config)
    return _Task(sizes, {size: _contents(config, model, size) for size in sizes}, keys)


def _contents(config: Config, model: ModelSpec, size: float) -> np.ndarray | TokenTree:
    mesh = Mesh.of(config.mesh)
    if steps := profiled_steps(config, model, mesh, size):
        return steps.profiled_tree()
    positions = typical_positions(config, model)
    if slices := row_slices_at(config, model, mesh, size):
        tokens = np.ones_like(positions)[None]
        row = Sequences(tokens, tokens, positions[None])
        return row_slices(row, slices.lengths, [0])[slices.profiled]
    return positions


def typical_positions(config: Config, model: ModelSpec) -> np.ndarray:
    """The positions of a sequence whose documents cost attention what the data's do on average."""
    seq_len = config.data.seq_len
    if not (config.data.document_mask and model.backend.masks_documents):
        return np.arange(seq_len)
    if (sample := first_rows(config, model)) is None:
        return np.arange(seq_len) % max(1, seq_len - 1)  # the costliest packed sequence
    pairs = visible_pairs(sample.positions)
    return sample.positions[np.abs(pairs - pairs.mean()).argmin()]


def _measure(
    config: Config, model: ModelSpec, task: _Task, place: torch.device, stand_ins: int
) -> Profiles:
    with _load_of(stand_ins), _notice_if_slow():
        return profiler.measure_those_that_fit(config, model, task.sizes, task.contents, place)


@contextmanager
def _notice_if_slow() -> Iterator[None]:
    notice = (
        "Each kind of layer is still being timed for the plan. The times are kept for later runs. "
        "partition=analytic plans without them."
    )
    timer = threading.Timer(_PATIENCE_S, console.say, [notice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _load_of(ranks: int) -> Iterator[None]:
    """Keep so many other ranks' cores busy, since cores share caches, memory and power."""
    done = threading.Event()

    def multiply() -> None:  # a long product leaves Python's lock to the profiler
        x = torch.ones(2048, 1024)
        weight = torch.ones(1024, 1024)
        result = torch.ones(2048, 1024)
        while not done.is_set():
            torch.mm(x, weight, out=result)

    threads = [threading.Thread(target=multiply, name="load") for _ in range(ranks)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def _total_s(model: ModelSpec, profile: Profile) -> float:
    return sum(profile.units[unit.cost_key].whole_s for unit in model.units)


def joined(model: ModelSpec, ranks: Sequence[Profiles]) -> Profiles:
    """Join the measurements of one kind of device.

    The units' proportions are the mean over the ranks. Their scale is that of the slower of the
    middle ranks: a pipeline waits for its slower stage, but no faulty device may set the plan.
    """
    result = {}
    for size in sorted(set.intersection(*map(set, ranks))):
        each = [rank[size] for rank in ranks]
        totals = [_total_s(model, profile) for profile in each]
        scale = median_high(totals) / fmean(totals)
        means = {key: np.mean([astuple(p.units[key]) for p in each], 0) for key in model.blocks}
        units = {key: UnitCost(*(scale * mean).tolist()) for key, mean in means.items()}
        result[size] = Profile(units, median_high(p.optimizer_s_per_param for p in each))
    return result


def by_stage(
    config: Config, model: ModelSpec, kinds: dict[str, Profiles], devices: Sequence[Device]
) -> Profiles:
    """Return the fastest kind's profiles, with each stage's slowness and memory where they differ.

    `devices` has an entry for each rank. A stage is as slow and as small as its weakest device.
    """
    mesh = Mesh.of(config.mesh)
    result = {}
    stages = [[devices[rank] for rank in mesh.stage_ranks(stage)] for stage in range(mesh.pp)]
    memories = [min(device.memory_gib or 0.0 for device in stage) for stage in stages]
    budgets: tuple[float, ...] = ()
    if config.hardware.kind == "auto" and len(set(memories)) > 1:
        budgets = _budgets_gib(config, memories)
    for size in sorted(set.intersection(*map(set, kinds.values()))):
        totals = {kind: _total_s(model, found[size]) for kind, found in kinds.items()}
        fastest = min(totals, key=totals.__getitem__)
        slowness = tuple(max(totals[d.kind] for d in stage) / totals[fastest] for stage in stages)
        slowness = slowness if len(kinds) > 1 else ()
        result[size] = replace(kinds[fastest][size], slowness=slowness, budgets_gib=budgets)
    return result


def with_shared_budgets(config: Config, world: World) -> Config:
    """Divide each GPU among the ranks that share it, unless the user has set the budget."""
    if world.device.type != "cuda" or world.on_nccl or config.memory.budget_gib:
        return config
    devices = world.all_gather(describe_device(world.device, 1))
    shares_gib = [(device.memory_gib or 0.0) / devices.count(device) for device in devices]
    mesh = Mesh.of(config.mesh)
    least_gib = [min(shares_gib[rank] for rank in mesh.stage_ranks(n)) for n in range(mesh.pp)]
    budgets = list(_budgets_gib(config, least_gib))
    return replace(config, memory=replace(config.memory, budget_gib=budgets))


def _budgets_gib(config: Config, memories_gib: Sequence[float]) -> tuple[float, ...]:
    """The default budget of each stage, given the memory that one of its ranks has."""
    own = (replace(config, hardware=replace(config.hardware, memory_gib=m)) for m in memories_gib)
    return tuple(budget_bytes(each, Mesh.of(config.mesh), n) / GIB for n, each in enumerate(own))


def _cache_path(config: Config, model: ModelSpec, task: _Task, device: Device, size: float) -> Path:
    mesh = Mesh.of(config.mesh)
    key = seed_of(
        (__version__, torch.__version__, device.kind, device.busy, device.kernels),
        (size, config.data.seq_len, config.train.precision, config.optim.kind),
        loss_of(config.loss).weight_depends_on,
        (mesh.tp, mesh.sequence_parallel, mesh.cp, mesh.ep, config.model.compile is True),
        list(model.blocks),  # their keys cover adapters and 4-bit weights
        _shape(task.contents, size),
    )
    return cache_dir() / "profiles" / f"{key:014x}.json"


def _shape(contents: profiler.Contents, size: float) -> list[object]:
    """All of a profiled microbatch that its times depend on."""
    if isinstance(tree := contents[size], np.ndarray):
        return list(np.flatnonzero(tree == 0).tolist())
    return [len(tree), tree.edges.tolist(), tree.depths.tolist(), tree.spans.tolist()]


def _cached(config: Config, model: ModelSpec, task: _Task, device: Device) -> Profiles:
    """Return all the task's sizes or none, since they were measured in turns to be compared."""
    found = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        for size in task.sizes:
            units, update_s = json.loads(_cache_path(config, model, task, device, size).read_text())
            found[size] = Profile({k: UnitCost(*units[k]) for k in model.blocks}, float(update_s))
        return found
    return {}


def _store(config: Config, model: ModelSpec, task: _Task, device: Device, found: Profiles) -> None:
    with suppress(OSError):  # a cache that cannot be written only costs time
        for size, profile in found.items():
            path = _cache_path(config, model, task, device, size)
            path.parent.mkdir(parents=True, exist_ok=True)
            table = {key: astuple(cost) for key, cost in profile.units.items()}
            write_text(path, json.dumps([table, profile.optimizer_s_per_param]))
