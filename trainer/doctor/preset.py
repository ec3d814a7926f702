"""The measurements as an option of the `hardware` group."""

import os
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import yaml

from trainer.config.schema import Config
from trainer.config.shipped import SHIPPED
from trainer.doctor.readings import Report
from trainer.errors import InputError
from trainer.planning.costs.rates import attention_gain
from trainer.planning.network import FAST_BYTES_PER_S, Link, link_entry
from trainer.runs.files import write_text
from trainer.schedule.links import FAR_S

_HEADER = "# Measured by `stagewise doctor`. Rates that are left out have their usual defaults.\n"
_UNLIKE = 2  # a link is listed if its rate is so many times the median, or the median its


def check_target(path: Path) -> None:
    """Refuse a file that could not be written, or not be used, before anything is measured."""
    example = "Name a file such as my_conf/hardware/mine.yaml."
    if os.path.isdir(path):
        raise InputError(f"--save {path} is a folder. {example}")
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--save {path} cannot be written: {folder} is no writable folder.")
    if path.parent.name == "hardware" and (SHIPPED / "hardware" / path.name).exists():
        raise InputError(f"--save {path} has the name of a shipped preset. {example}")


def save(path: Path, report: Report, config: Config) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, _HEADER + yaml.safe_dump(preset(report, config), sort_keys=False))


def preset(report: Report, config: Config) -> dict[str, object]:
    """Take medians, so that one faulty part does not shape every plan. Slow links are listed."""
    hardware = config.hardware
    devices = report.ranks
    on_gpus = hardware.device == "cuda"
    reached = _median(device.tflops for device in devices)
    fp32 = _median(device.fp32_tflops for device in devices)
    # MFU is reported against the peak, so a known peak stays and the efficiency carries the rest.
    peak = max(reached, hardware.peak_tflops or 0) if devices[0].bf16_tflops else reached
    sizes = list(Counter(device.host for device in devices).values())
    within = _median(link.gb_per_s for link in report.links if not link.crosses_hosts)
    between = _median(link.gb_per_s for link in report.links if link.crosses_hosts)
    # A data center gives each device a link, and Ethernet each host.
    is_shared = between * 1e9 < FAST_BYTES_PER_S[str(hardware.device)]
    delays_us = [
        _median(link.latency_us for link in report.links if link.crosses_hosts == crosses)
        for crosses in (True, False)
    ]
    attention_peak = peak if report.precision == "bf16" else fp32 * peak / reached
    if report.precision == "bf16":  # the key is FlashAttention-2's, whichever kernel was timed
        attention_peak *= attention_gain(devices[0].name, not config.data.document_mask)
    values = {
        "device": hardware.device,
        "gpu_name": devices[0].name if on_gpus else None,
        "memory_gib": min(device.memory_gib or 0 for device in devices),
        "peak_tflops": peak if on_gpus else None,
        "fp32_tflops": fp32 * peak / reached,
        "memory_gb_per_s": _median(device.memory_gb_per_s for device in devices),
        "devices_per_node": _devices_per_node(sizes) if between else devices[0].visible_gpus,
        "intra_node_gb_per_s": within,
        "inter_node_gb_per_s": between,
        "network_gbit_per_s": 8 * between * is_shared,
        "links": _unlike_links(report, between),
        "matmul_efficiency": reached / peak,
        "attention_efficiency": min(
            1.0, _median(device.attention_tflops for device in devices) / attention_peak
        ),
        "bandwidth_efficiency": 1.0,
        "kernel_us": _median(device.kernel_us for device in devices),
        "message_us": next((us for us in delays_us if 0 < us / 1e6 < FAR_S), None),
    }
    return {
        key: float(f"{value:.4g}") if isinstance(value, float) else value
        for key, value in values.items()
        if value
    }


def _devices_per_node(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _unlike_links(report: Report, usual_gb_per_s: float) -> list[list[float]]:
    """The pairs of hosts that are far apart, or whose rate is not about the usual one."""
    hosts = report.hosts_of(range(len(report.ranks)))
    by_pair = defaultdict(list)
    for link in report.links:
        if link.crosses_hosts and link.gb_per_s:
            by_pair[tuple(sorted(map(hosts.index, link.hosts)))].append(link)
    entries = []
    for (one, other), links in sorted(by_pair.items()):
        rate = _median(link.gb_per_s for link in links)
        delay_s = _median(link.latency_us for link in links) / 1e6
        if delay_s >= FAR_S or not 1 / _UNLIKE < rate / usual_gb_per_s < _UNLIKE:
            entries.append(link_entry(one, other, Link(rate * 1e9, delay_s, True)))
    return entries


def how_to_use(path: Path) -> str:
    if path.parent.name == "hardware" and path.suffix == ".yaml":
        words = ["--config-dir", str(path.parents[1]), f"hardware={path.stem}"]
        return f"Plan with: stagewise plan {shlex.join(words)}"
    return (
        "Move it to my_conf/hardware/mine.yaml, and plan with: "
        "stagewise plan --config-dir my_conf hardware=mine"
    )


def _median(values: Iterable[float | None]) -> float:
    """The median of the values that were measured, or 0 if none was."""
    return statistics.median([value for value in values if value] or [0.0])
