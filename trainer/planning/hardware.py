"""What the ranks will run on, found without importing torch."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from trainer.config.keys import either, show
from trainer.config.mesh import Mesh
from trainer.config.schema import Config, HardwareConfig
from trainer.config.shipped import shipped_hardware
from trainer.errors import InputError
from trainer.models.backends import configured_backend
from trainer.planning.network import Network

GIB = 2**30
_GPU_FILES = (
    *("a100_80g", "a100_40g", "h100", "h200", "b200", "gb200"),
    *("l40s", "rtx3090", "rtx4090", "rtx5090", "rtx_pro_6000"),
)
_SHARED = ("devices_per_node", "intra_node_gb_per_s", "inter_node_gb_per_s", "host_memory_gib")
_REQUIRED = ("memory_gib", "peak_tflops", "memory_gb_per_s")
BF16_CAPABILITY = 8  # the first compute capability with bf16 arithmetic


class Gpu(NamedTuple):
    name: str
    memory_gib: float


# Each rank's GPU, once a job's hosts have turned out to have unlike ones.
_unlike_gpus: list[Gpu] = []


def own_gpu(config: Config, local_rank: int) -> Gpu | None:
    """The GPU that a rank of this host will take, if the config leaves its kind open."""
    hardware = config.hardware
    is_open = hardware.kind == "auto" and hardware.device != "cpu" and not hardware.stages
    gpus = visible_gpus() if is_open else ()
    return gpus[local_rank % len(gpus)] if gpus else None


def with_hosts(config: Config, hosts: Sequence[str], gpus: Sequence[Gpu | None] = ()) -> Config:
    """Plan for the job's real hosts from now on. Both lists have an entry for each rank."""
    sizes = [len(list(ranks)) for _, ranks in groupby(hosts)]
    known = tuple(filter(None, gpus))
    is_unlike = len(sizes) > 1 and len(known) == len(hosts) and not _are_alike(known)
    _unlike_gpus[:] = known if is_unlike else ()
    if len(sizes) < 2:
        return config
    each = sizes if len(set(sizes)) > 1 else sizes[0]
    return replace(config, hardware=replace(config.hardware, devices_per_node=each))


def _job_gpus() -> tuple[Gpu, ...]:
    """The GPUs that the job's ranks take in turn."""
    return tuple(_unlike_gpus) or visible_gpus()


def visible_gpus() -> tuple[Gpu, ...]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return tuple(_installed_gpus().values())
    gpus = []
    for wanted in chosen.replace(" ", "").split(","):
        found = [
            gpu
            for (index, uuid), gpu in _installed_gpus().items()
            if wanted == index or wanted.startswith("MIG-") or wanted and uuid.startswith(wanted)
        ]
        if not found:  # CUDA too stops at the first entry that it does not know
            break
        gpus.append(found[0])
    return tuple(gpus)


@cache
def _nvidia_smi(*columns: str) -> list[list[str]]:
    """A row for each installed GPU. There are none where the tool or a column is missing."""
    query = [f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in table.splitlines() if len(row := line.split(", ")) == len(columns)]


def _installed_gpus() -> dict[tuple[str, str], Gpu]:
    # A GPU that shares the host's memory reports no size of its own.
    return {
        (index, uuid): Gpu(name, int(mib) / 1024 if mib.isdigit() else own_memory_gib())
        for index, uuid, name, mib in _nvidia_smi("index", "uuid", "name", "memory.total")
    }


def driver_version() -> str | None:
    return next((version for (version,) in _nvidia_smi("driver_version")), None)


def own_memory_gib() -> float:
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            size = min(size, int(Path("/sys/fs/cgroup", limit).read_text()))
    return round(size / GIB, 1)


def host_memory_gib(config: Config) -> float | None:
    """The memory of one of the job's hosts, or None if that is not known."""
    hardware = config.hardware
    if hardware.host_memory_gib or hardware.device == "cpu":
        return hardware.host_memory_gib or hardware.memory_gib
    if hardware.stages:
        return with_rates(config).host_memory_gib
    return own_memory_gib() if hardware.kind == "auto" else None


@cache
def _shipped(name: str) -> HardwareConfig:
    return HardwareConfig(**shipped_hardware(name))


def _is(hardware: HardwareConfig, gpu: Gpu) -> bool:
    return hardware.gpu_name is not None and hardware.gpu_name.lower() in gpu.name.lower()


def _file_of(gpu: Gpu) -> HardwareConfig | None:
    """The shipped file of this GPU's model."""
    return next((file for file in map(_shipped, _GPU_FILES) if _is(file, gpu)), None)


def resolve_hardware(config: Config) -> Config:
    """Fill in the device, its memory and its peak, as far as this host can tell.

    The memory and the peak stay open where they differ between the devices.
    """
    config = _with_stages(config)
    hardware = config.hardware
    gpus = _job_gpus() if hardware.device != "cpu" else ()
    named = hardware.kind not in ("auto", "cpu")
    device = hardware.device or (
        "cuda" if named or gpus or config.launcher.gpus_per_node else "cpu"
    )
    if not configured_backend(config.model).computes:
        device = "cpu"  # on NCCL the host never waits, so no bubble would show
    hardware = replace(hardware, device=device)
    if device == "cpu":
        hardware = replace(hardware, memory_gib=hardware.memory_gib or own_memory_gib())
    elif named:
        if missing := [f"hardware.{key}" for key in _REQUIRED if not getattr(hardware, key)]:
            raise InputError(
                f"hardware={hardware.kind} lacks rates that planning needs. "
                f"Set {', '.join(missing)} in its file."
            )
    elif gpus and not hardware.stages and _are_alike(gpus):
        known = _file_of(gpus[0])
        hardware = replace(
            hardware,
            memory_gib=hardware.memory_gib or min(gpu.memory_gib for gpu in gpus),
            peak_tflops=hardware.peak_tflops or (known.peak_tflops if known else None),
        )
    return replace(config, hardware=hardware)


def _are_alike(gpus: tuple[Gpu, ...]) -> bool:
    return len({(gpu.name, round(gpu.memory_gib)) for gpu in gpus}) <= 1


def _with_stages(config: Config) -> Config:
    """Check `hardware.stages`, and fill in the device and the mesh.pp that it implies."""
    hardware = config.hardware
    names = config.hardware.stages
    if not names:
        return config
    given = f"hardware.stages={show(names)}"
    if unknown := [name for name in names if name not in _GPU_FILES]:
        raise InputError(
            f"{given} names {unknown[0]}, which is not a GPU that Stagewise has a file for. "
            f"Use {either(sorted(_GPU_FILES))}."
        )
    if not configured_backend(config.model).computes:
        raise InputError(
            f"{given} does not apply to model=emulated, which runs on CPUs. Leave it out, and use "
            "model.slow_ranks for a slower stage."
        )
    if hardware.kind != "auto" or hardware.device == "cpu":
        other = "hardware.device=cpu" if hardware.kind == "auto" else f"hardware={hardware.kind}"
        raise InputError(f"{given} and {other} both choose the devices. Leave one out.")
    if config.mesh.pp not in (None, len(names)):
        raise InputError(
            f"{given} needs one name for each stage of mesh.pp={config.mesh.pp}. "
            f"Use mesh.pp={len(names)}, or list {config.mesh.pp}."
        )
    return replace(
        config, hardware=replace(hardware, device="cuda"), mesh=replace(config.mesh, pp=len(names))
    )


def with_rates(config: Config, mesh: Mesh | None = None, stage: int = 0) -> HardwareConfig:
    """The hardware of a stage, with every rate that is not set taken from the nearest shipped file.

    Where the stages' files differ in their links or hosts, the least counts for all.
    """
    hardware = config.hardware
    base = _shipped("cpu" if hardware.device == "cpu" else _GPU_FILES[0])
    gpus = _job_gpus() if (hardware.kind, hardware.device) == ("auto", "cuda") else ()
    if hardware.stages:
        files = [_shipped(name) for name in hardware.stages]
        gpus = ()
        least = {key: min(getattr(file, key) for file in files) for key in _SHARED}
        base = replace(files[stage], **least)
    elif gpus:
        own = [gpus[rank % len(gpus)] for rank in mesh.stage_ranks(stage)] if mesh else gpus
        smallest = min(own, key=lambda gpu: gpu.memory_gib)
        base = replace(_file_of(smallest) or base, memory_gib=smallest.memory_gib)
    # A rank that sees one GPU may have been shown only its own.
    if node := config.launcher.gpus_per_node or (len(gpus) if len(gpus) > 1 else 0):
        base = replace(base, devices_per_node=node)
    unset = [field.name for field in fields(hardware) if getattr(hardware, field.name) is None]
    return replace(hardware, **{key: getattr(base, key) for key in unset})


def network_of(config: Config) -> Network:
    return Network.of(with_rates(config))


def unlike_stages(config: Config, mesh: Mesh) -> list[Config]:
    """A config with each stage's own rates, or none where all the devices are alike."""
    hardware = config.hardware
    mixed = (hardware.kind, hardware.device) == ("auto", "cuda") and not _are_alike(_job_gpus())
    stages = range(mesh.pp if hardware.stages or mixed else 0)
    return [replace(config, hardware=with_rates(config, mesh, stage)) for stage in stages]


def is_present(config: Config) -> bool:
    """Whether this host has the kind of device that the config names."""
    hardware = config.hardware
    if hardware.device == "cpu":
        return True
    if hardware.stages:  # they are planned from their files
        return False
    return any(hardware.kind == "auto" or _is(hardware, gpu) for gpu in visible_gpus()[:1])


def best_precision(config: Config) -> str:
    """What `train.precision=auto` means: bf16 on GPUs that have the arithmetic for it."""
    hardware = config.hardware
    if hardware.device != "cuda":
        return "fp32"
    if hardware.stages:
        return "bf16"
    used = {gpu.name for gpu in visible_gpus() if not hardware.gpu_name or _is(hardware, gpu)}
    for name, capability in _nvidia_smi("name", "compute_cap") if used else ():
        major = capability.partition(".")[0]
        if name in used and major.isdigit() and int(major) < BF16_CAPABILITY:
            return "fp32"
    return "bf16"


def require_present(config: Config, on_this_host: bool = False) -> None:
    """Refuse a GPU job on a host without GPUs, or with too few if all ranks are `on_this_host`."""
    hardware = config.hardware
    if hardware.device == "cuda" and not visible_gpus():
        key = f".stages={show(hardware.stages)}" if hardware.stages else f"={hardware.kind}"
        raise InputError(
            f"hardware{key} needs GPUs, and none is visible on this host. Use "
            "`stagewise plan` to plan for it, or hardware=cpu to train here."
        )
    if hardware.device == "cuda" and (hardware.kind != "auto" or hardware.stages) and on_this_host:
        require_gpus(Mesh.of(config.mesh).size)


def require_gpus(ranks: int) -> None:
    if ranks > (visible := len(visible_gpus())):
        raise InputError(
            f"The mesh needs {ranks} ranks, and this host has {visible} visible "
            f"GPU{'s' * (visible != 1)}. Use a smaller mesh, more hosts, or hardware=cpu."
        )
