"""Which devices, links and groups stand out, and what to try about them."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.console.wording import abridged
from trainer.doctor.readings import Connection, DeviceReading, Report
from trainer.planning.hardware import with_rates


class _Limits(NamedTuple):
    """A part is slow below these shares of its peers' rates, or above this latency."""

    product: float
    memory: float
    link: float
    group: float
    latency_us: float


# CPU ranks share caches and cores with whatever else runs, so they differ more.
_LIMITS = {"cuda": _Limits(0.85, 0.85, 0.5, 0.5, 200), "cpu": _Limits(0.35, 0.15, 0.2, 0.1, 5000)}
_LINK_SHARE_OF_PLANNED = 0.2
_GPU_SHARE_OF_PEAK = 0.4
_LATENCY_OVER_PEERS = 5
_FREE_SHARE = 0.9

_SAVE = "If that is its normal speed, plan with the preset that `doctor --save FILE` writes."
_DEVICE_REMEDY = {
    "cuda": "Look for other processes, a power cap or thermal throttling with `nvidia-smi -q -d "
    "PERFORMANCE,PIDS`. Every step waits for the slowest GPU, so leave it out if it stays slow.",
    "cpu": "Look for other processes on that host, and give every rank as many cores.",
}
_NETWORK_REMEDY = (
    "Check the cable, the switch port and any rate limit (`ethtool`, `ibstat`, `tc qdisc`), and "
    "that {variable} names the fast interface."
)
_HOST_REMEDY = {
    "cuda": "Check the path between the GPUs with `nvidia-smi topo -m`, and that NCCL_P2P_DISABLE "
    "is not set.",
    "cpu": "Look for other processes on that host.",
}


@dataclass(frozen=True)
class Slow:
    connection: Connection
    symptom: str  # reads well after "the link"
    among_peers: bool  # False where it only falls short of the hardware's preset


def slow_devices(devices: Sequence[DeviceReading], config: Config) -> dict[int, str]:
    """The symptom of each rank whose device is slow. A GPU is compared with those of its model."""
    limits = _LIMITS[str(config.hardware.device)]
    found = {}
    kinds = defaultdict(list)
    for device in devices:
        kinds[device.name if config.hardware.device == "cuda" else None].append(device)
    for key, share, verb, unit in (
        ("memory_gb_per_s", limits.memory, "copies memory", "GB/s"),
        ("tflops", limits.product, "multiplies", "TFLOP/s"),
    ):
        for peers in kinds.values():
            rates = {d.rank: rate for d in peers if (rate := getattr(d, key))}
            usual = statistics.median_high(rates.values()) if rates else 0
            for rank, rate in rates.items():
                if rate < share * usual:
                    found[rank] = f"{verb} at {rate:.3g} {unit}, where the others reach {usual:.3g}"
    peak = config.hardware.peak_tflops
    for device in devices:
        if peak and device.bf16_tflops and device.bf16_tflops < _GPU_SHARE_OF_PEAK * peak:
            symptom = f"multiplies at {device.bf16_tflops:.3g} TFLOP/s, of a peak of {peak:g}"
            found.setdefault(device.rank, symptom)
    return found


def slow_links(links: Sequence[Connection], config: Config) -> Iterator[Slow]:
    """A link is compared with those that also stay within a host, or also leave one."""
    limits = _LIMITS[str(config.hardware.device)]
    planned = with_rates(config)
    for crossing in (False, True):
        peers = [link for link in links if link.gb_per_s and link.crosses_hosts == crossing]
        if not peers:
            continue
        usual = statistics.median_high(link.gb_per_s or 0 for link in peers)
        usual_us = statistics.median_low(link.latency_us or 0 for link in peers)
        expected = (planned.inter_node_gb_per_s if crossing else planned.intra_node_gb_per_s) or 0
        if crossing and planned.network_gbit_per_s:
            expected = planned.network_gbit_per_s / 8
        for link in peers:
            rate = link.gb_per_s or 0
            latency_us = link.latency_us or 0
            carries = f"carries {rate:.3g} GB/s"
            takes = f"takes {latency_us:,.0f} µs a message"
            if rate < limits.link * usual:
                yield Slow(link, f"{carries}, where others like it carry {usual:.3g}", True)
            elif latency_us > max(limits.latency_us, _LATENCY_OVER_PEERS * usual_us):
                yield Slow(link, f"{takes}, where others like it take {usual_us:,.0f}", True)
            elif rate < _LINK_SHARE_OF_PLANNED * expected:
                yield Slow(link, f"{carries}, where plans assume {expected:g}", False)
            elif latency_us > max(
                limits.latency_us, _LATENCY_OVER_PEERS * (planned.message_us or 0)
            ):
                yield Slow(link, f"{takes}, where plans assume {planned.message_us:g}", False)


def slow_groups(groups: Sequence[Connection], config: Config) -> Iterator[Slow]:
    """A group is compared with those of its axis that span as many hosts."""
    alike = defaultdict(list)
    for group in groups:
        if group.gb_per_s:
            alike[group.kind, len(set(group.hosts))].append((group, group.gb_per_s))
    for peers in alike.values():
        usual = statistics.median_high(rate for _, rate in peers)
        for group, rate in peers:
            if rate < _LIMITS[str(config.hardware.device)].group * usual:
                yield Slow(
                    group, f"reduces at {rate:.3g} GB/s, where others reach {usual:.3g}", True
                )


def network_remedy(backend: str | None) -> str:
    variable = "NCCL_SOCKET_IFNAME or NCCL_IB_HCA" if backend == "nccl" else "GLOO_SOCKET_IFNAME"
    return _NETWORK_REMEDY.format(variable=variable)


def add_warnings(report: Report, config: Config) -> None:
    _warn_of_versions(report)
    _warn_of_gpu_memory(report, config)
    for rank, symptom in slow_devices(report.ranks, config).items():
        message = f"The device of {report.name([rank])} {symptom}."
        report.warn("slow_device", [rank], message, _DEVICE_REMEDY[str(config.hardware.device)])
    _warn_of_connections(report, config)


def _warn_of_versions(report: Report) -> None:
    for name in dict.fromkeys(name for device in report.ranks for name in device.versions):
        holders = defaultdict(list)
        for device in report.ranks:
            if name in device.versions:
                holders[device.versions[name]].append(device.rank)
        usual = max(holders, key=lambda version: len(holders[version]))
        for version, ranks in holders.items():
            if version != usual:
                report.warn(
                    "version",
                    ranks,
                    f"The version of {name} is {version} for {report.name(ranks)}, and {usual} "
                    f"for {report.name(holders[usual])}.",
                    "Install the same version on every host.",
                )


def _warn_of_gpu_memory(report: Report, config: Config) -> None:
    users = defaultdict(list)
    for device in report.ranks:
        if device.uuid:
            users[device.uuid].append(device.rank)
    for ranks in users.values():
        planned_gib = config.hardware.memory_gib or 0
        if config.hardware.stages:
            mesh = Mesh.of(config.mesh)
            planned_gib = with_rates(config, mesh, mesh.place(ranks[0]).stage).memory_gib or 0
        free_gib = report.ranks[ranks[0]].free_memory_gib or 0
        if len(ranks) > 1:
            report.warn(
                "shared_device",
                ranks,
                f"One GPU is shared by {report.name(ranks)}, so the whole job uses gloo, not NCCL.",
                "Start one rank for each GPU. Otherwise each rank is planned for its share of it.",
            )
        elif free_gib < _FREE_SHARE * planned_gib and not config.memory.budget_gib:
            report.warn(
                "low_memory",
                ranks,
                f"The GPU of {report.name(ranks)} has {free_gib:.1f} GiB free, where plans assume "
                f"a card of {planned_gib:.1f} GiB.",
                "End the other processes that `nvidia-smi` lists, or set memory.budget_gib.",
            )


def _warn_of_connections(report: Report, config: Config) -> None:
    """One warning for each host or pair of hosts, however many links it has."""
    by_hosts = defaultdict(list)
    for slow in slow_links(report.links, config):
        by_hosts[frozenset(slow.connection.hosts)].append(slow)
    crossing = [hosts for hosts in by_hosts if len(hosts) > 1]
    common = frozenset.intersection(*crossing) if len(crossing) > 1 else frozenset()

    def remedy(slow: Slow) -> str:
        if not slow.connection.crosses_hosts:
            advice = _HOST_REMEDY[str(config.hardware.device)]
        else:
            ends = abridged([*common])
            blame = f"Every slow link between hosts ends at {ends}. " if common else ""
            advice = blame + network_remedy(report.backend)
        return advice if slow.among_peers else f"{advice} {_SAVE}"

    for found in by_hosts.values():
        worst = min(found, key=lambda slow: slow.connection.gb_per_s or 0)
        first, second = (report.name([rank]) for rank in worst.connection.ranks)
        message = f"The link between {first} and {second} is slow: it {worst.symptom}."
        if len(found) > 1:
            message += f" It is the slowest of {len(found)} slow links there."
        ranks = [rank for slow in found for rank in slow.connection.ranks]
        report.warn("slow_link", ranks, message, remedy(worst))
    for slow in slow_groups(report.groups, config):
        group = slow.connection
        if not any(hosts <= set(group.hosts) for hosts in by_hosts):
            message = f"The {group.kind} group of {report.name(group.ranks)} {slow.symptom}."
            report.warn("slow_group", group.ranks, message, remedy(slow))
