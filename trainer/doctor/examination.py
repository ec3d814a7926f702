"""The order of the doctor's checks, and what it means when one of them fails."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.console.wording import abridged
from trainer.doctor import outliers, topology
from trainer.doctor.readings import Connection, Report, blank_report

_IMPORT_TIMEOUTS = 6  # imports from a cold network file system take far longer than a check
_RECHECKS = 3
_MOST_RECHECKING_S = 10.0
_FIREWALL = "A firewall must let the hosts reach each other on any TCP port."
_PATIENCE = "If the host is only slow, raise train.hang_timeout_s."


@dataclass
class Answers:
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    stuck: list[int] = field(default_factory=list)  # alive, but still in the step
    silent: list[int] = field(default_factory=list)  # not even their heartbeat arrives


Ask = Callable[[str, Mapping[int, Sequence[object]], float, bool], Answers]


class _CannotGoOn(Exception):
    """The report has the reason, and later checks would only fail with it."""


class Examination:
    def __init__(self, config: Config, hosts: Sequence[str], ask: Ask) -> None:
        self._config = config
        self._ask = ask
        self._timeout_s = config.train.hang_timeout_s
        self._on_cpus = config.hardware.device == "cpu"
        self._report = blank_report(config, hosts)
        self._everyone: dict[int, Sequence[object]] = dict.fromkeys(range(len(hosts)), ())

    def run(self) -> Report:
        report = self._report
        try:
            self._alone("hello", self._everyone, "starting")
            addresses = self._alone("listen", self._everyone, "opening a port")
            self._tell_hosts_apart(addresses)
            self._check_devices()
            self._check_routes(addresses)
            self._join()
            self._check_connections()
            self._check_uses()
        except _CannotGoOn:
            pass
        outliers.add_warnings(report, self._config)
        return report

    def _tell_hosts_apart(self, addresses: Mapping[int, Any]) -> None:
        """Add the address to a name that several hosts share, as containers often do."""
        seen = defaultdict(set)
        for device in self._report.ranks:
            seen[device.host].add(addresses[device.rank][0])
        for device in self._report.ranks:
            if len(seen[device.host]) > 1:
                device.host += f" ({addresses[device.rank][0]})"

    def _check_devices(self) -> None:
        devices = self._report.ranks
        for rank, versions in self._alone("versions", self._everyone, "reading versions").items():
            devices[rank].versions = versions
        patience_s = _IMPORT_TIMEOUTS * self._timeout_s
        for rank, found in self._alone("load", self._everyone, "setting up", patience_s).items():
            devices[rank] = replace(devices[rank], **found)
        self._benchmark(list(self._everyone))
        deadline = time.monotonic() + _MOST_RECHECKING_S
        for _ in range(_RECHECKS):  # alone, in case it only lost the race for a shared core
            for rank in outliers.slow_devices(devices, self._config):
                if time.monotonic() < deadline:
                    self._benchmark([rank])

    def _benchmark(self, ranks: Sequence[int]) -> None:
        for rank, rates in self._alone("benchmark", dict.fromkeys(ranks, ()), "computing").items():
            device = self._report.ranks[rank]
            for key, rate in rates.items():
                best = min if key.endswith("_us") else max
                setattr(device, key, best(rate, getattr(device, key) or rate))

    def _check_routes(self, addresses: Mapping[int, Any]) -> None:
        """The first rank of each host connects to that of every other."""
        report = self._report
        firsts = sorted({d.host: d.rank for d in reversed(report.ranks)}.values())
        others = {rank: [peer for peer in firsts if peer != rank] for rank in firsts}
        arguments = {
            rank: ([addresses[peer] for peer in peers], self._timeout_s / 3)
            for rank, peers in others.items()
        }
        cut: dict[frozenset[int], str] = {}
        for rank, reasons in sorted(self._alone("reach", arguments, "connecting").items()):
            for peer, reason in zip(others[rank], reasons, strict=True):
                if reason:
                    source, target = report.hosts_of([rank, peer])
                    text = f"{source} cannot reach {target} at {addresses[peer][0]} ({reason})"
                    cut.setdefault(frozenset((rank, peer)), text)
        if not cut:
            return
        remedy = f"{outliers.network_remedy('gloo')} {_FIREWALL}"
        if len(cut) > 1 and (common := frozenset.intersection(*cut)):
            message = f"The host {abridged(report.hosts_of([*common]))} is cut off"
            report.error("cut_link", [*common], f"{message}: {abridged([*cut.values()])}.", remedy)
        else:
            for pair, text in cut.items():
                first, second = report.hosts_of(sorted(pair))
                message = f"The link between {first} and {second} does not answer: {text}."
                report.error("cut_link", sorted(pair), message, remedy)
        raise _CannotGoOn

    def _join(self) -> None:
        report = self._report
        mesh = Mesh.of(self._config.mesh)
        hosts = [device.host for device in report.ranks]
        experts = self._config.mesh.ep is not None  # preflight sets it for every mixture
        report.links = topology.links(mesh, hosts, experts)
        report.groups = topology.groups(mesh, hosts, experts)
        groups = list(dict.fromkeys(tuple(each.ranks) for each in report.links + report.groups))
        stage_links = [link.ranks for link in report.links if link.kind == "pp"]
        arguments = dict.fromkeys(self._everyone, (groups, stage_links))
        answers = self._ask("join", arguments, self._timeout_s, True)
        self._note_silence(answers, "joining the others")
        if report.ok:
            everyone = list(self._everyone)
            self._note_failure(f"The group of all {report.name(everyone)}", everyone, answers)
        if not report.ok:
            raise _CannotGoOn
        report.backend = answers.results[0]

    def _check_connections(self) -> None:
        report = self._report
        config = self._config
        for step, connections, find_slow in (
            ("link", report.links, outliers.slow_links),
            ("group", report.groups, outliers.slow_groups),
        ):
            # GPUs are measured under the load of their neighbours, as they would train. CPU ranks
            # of one host would mostly measure how they share its cores.
            for together in topology.rounds(connections, "hosts" if self._on_cpus else "ranks"):
                self._measure(step, together)
            deadline = time.monotonic() + _MOST_RECHECKING_S
            for _ in range(_RECHECKS):
                found = find_slow(connections, config)
                suspects = [slow.connection for slow in found if slow.among_peers or self._on_cpus]
                for together in topology.rounds(suspects, "hosts"):
                    if time.monotonic() < deadline:
                        self._measure(step, together)

    def _check_uses(self) -> None:
        """Measure the transfers between stages and the all-to-alls as training runs them."""
        report = self._report
        mesh = Mesh.of(self._config.mesh)
        exchanging = mesh.groups("cp") + mesh.groups("ep")
        on_nccl = report.backend == "nccl"
        for step, connections in (
            ("transfer", [link for link in report.links if link.kind == "pp" and on_nccl]),
            ("exchange", [group for group in report.groups if group.ranks in exchanging]),
        ):
            for together in topology.rounds(connections, "hosts" if self._on_cpus else "ranks"):
                self._measure(step, together)

    def _measure(self, step: str, connections: Sequence[Connection]) -> None:
        report = self._report
        arguments = {rank: (each.ranks,) for each in connections for rank in each.ranks}
        answers = self._ask(step, arguments, self._timeout_s, True)
        is_link = step in ("link", "transfer")
        self._note_silence(answers, "using a link" if is_link else "using a group")
        for each in connections:
            name = f"The {each.kind} group of {report.name(each.ranks)}"
            if is_link:
                name = "The link between {} and {}".format(*(report.name([r]) for r in each.ranks))
            if not all(rank in answers.results for rank in each.ranks):
                if set(each.ranks).isdisjoint(answers.silent):
                    self._note_failure(name, each.ranks, answers)
                continue
            results = (answers.results[rank] for rank in each.ranks)
            latencies, rates, intact, *costs = zip(*results, strict=True)
            # The slower direction counts, and the best of the attempts.
            if step == "transfer":
                each.transfer_gb_per_s = min(rates)
                each.product_slowdown = max(costs[0])
            elif step == "exchange":
                each.all_to_all_gb_per_s = min(rates)
                each.all_to_all_gib = max(costs[0]) if report.backend == "nccl" else None
            else:
                each.latency_us = min(max(latencies), each.latency_us or float("inf"))
                each.gb_per_s = max(min(rates), each.gb_per_s or 0.0)
            if not all(intact) and each.intact is not False:
                remedy = (
                    "Do not train on it. Check the cable and the adapters, and within a host try "
                    "NCCL_P2P_DISABLE=1, in case the IOMMU or ACS breaks direct transfers."
                )
                report.error(
                    "corrupted", each.ranks, f"{name} changes the data it carries.", remedy
                )
            each.intact = all(intact) and each.intact is not False
        if len(answers.results) < len(arguments):
            raise _CannotGoOn

    def _alone(
        self,
        step: str,
        arguments: Mapping[int, Sequence[object]],
        activity: str,
        timeout_s: float | None = None,
    ) -> dict[int, Any]:
        """Have each rank take a step by itself, and return the results by rank."""
        report = self._report
        answers = self._ask(step, arguments, timeout_s or self._timeout_s, False)
        self._note_silence(answers, activity)
        if answers.stuck:
            message = f"No result came from {report.name(answers.stuck)} while {activity}."
            remedy = f"Look for errors in `dmesg` and `nvidia-smi` there. {_PATIENCE}"
            report.error("stuck_rank", answers.stuck, message, remedy)
        by_error = defaultdict(list)
        for rank, error in sorted(answers.errors.items()):
            by_error[error].append(rank)
        for error, ranks in by_error.items():
            message = f"A check failed for {report.name(ranks)} while {activity}: {error}"
            remedy = "Correct that there, or leave the device or host out of the job."
            report.error("failed_rank", ranks, message, remedy)
        if not report.ok:
            raise _CannotGoOn
        return answers.results

    def _note_silence(self, answers: Answers, activity: str) -> None:
        if answers.silent:
            report = self._report
            report.error(
                "silent_rank",
                answers.silent,
                f"No answer came from {report.name(answers.silent)} for {self._timeout_s:g} s "
                f"while {activity}: the process is frozen, or its link to {report.ranks[0].host} "
                "is cut.",
                f"Check that host and its network. {_FIREWALL} {_PATIENCE}",
            )

    def _note_failure(self, name: str, ranks: Sequence[int], answers: Answers) -> None:
        """Report the failure, if any, of a step that these ranks took together."""
        errors = [answers.errors[rank] for rank in ranks if rank in answers.errors]
        if not errors and set(ranks).isdisjoint(answers.stuck):
            return
        what = f"fails: {errors[0]}" if errors else f"does not answer within {self._timeout_s:g} s."
        remedy = (
            "" if self._on_cpus else "Run again with NCCL_DEBUG=INFO, and read the ranks' logs. "
        )
        if len(self._report.hosts_of(ranks)) > 1:
            remedy += f"{outliers.network_remedy('gloo' if self._on_cpus else 'nccl')} {_FIREWALL} "
            remedy += "Both ends and the switch must have the same MTU."
        elif self._on_cpus:
            remedy += "Check that the host has free memory and ports."
        else:
            remedy += "Try NCCL_P2P_DISABLE=1, and give a container a larger /dev/shm."
        self._report.error("cut_link", ranks, f"{name} {what}", remedy)
