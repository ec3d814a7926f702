"""What the doctor measures and concludes. `--json` prints these records."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from trainer.config.schema import Config
from trainer.console.wording import name_ranks


@dataclass
class DeviceReading:
    """One rank's device. A value stays None where its check did not run."""

    rank: int
    host: str
    device: str | None = None
    name: str | None = None
    uuid: str | None = None
    memory_gib: float | None = None
    free_memory_gib: float | None = None
    threads: int | None = None
    visible_gpus: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    attention: str | None = None
    passed_over: Sequence[str] = ()  # why each newer attention kernel that is installed is not used
    bf16_tflops: float | None = None
    fp32_tflops: float | None = None
    attention_tflops: float | None = None
    memory_gb_per_s: float | None = None
    kernel_us: float | None = None

    @property
    def tflops(self) -> float | None:
        return self.bf16_tflops or self.fp32_tflops


@dataclass
class Connection:
    """A link between two ranks, or a group that runs collectives."""

    kind: str  # the axis that uses it: pp, tp, cp, dp, ep or expert_replicas
    ranks: list[int]
    hosts: list[str]  # one for each rank
    latency_us: float | None = None
    gb_per_s: float | None = None
    intact: bool | None = None  # whether every value arrived as it was sent
    # Of a link between stages on NCCL, whose kernels training holds to a few thread blocks.
    transfer_gb_per_s: float | None = None
    product_slowdown: float | None = None  # a product's time beside a waiting receive, over alone
    # Of a group that cp or ep uses.
    all_to_all_gb_per_s: float | None = None
    all_to_all_gib: float | None = None  # what NCCL took of each GPU for it

    @property
    def crosses_hosts(self) -> bool:
        return len(set(self.hosts)) > 1


@dataclass(frozen=True)
class Problem:
    """Training would not work with an error, and would be slower or at risk with a warning."""

    severity: Literal["error", "warning"]
    kind: str
    ranks: list[int]
    hosts: list[str]
    message: str
    remedy: str


@dataclass
class Report:
    mesh: dict[str, int]
    precision: str
    backend: str | None = None
    ranks: list[DeviceReading] = field(default_factory=list)
    links: list[Connection] = field(default_factory=list)
    groups: list[Connection] = field(default_factory=list)
    findings: list[Problem] = field(default_factory=list)
    saved: str | None = None

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def hosts_of(self, ranks: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(self.ranks[rank].host for rank in ranks))

    def name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, [device.host for device in self.ranks])

    def error(self, kind: str, ranks: Sequence[int], message: str, remedy: str) -> None:
        hosts = self.hosts_of(ranks)
        self.findings.append(Problem("error", kind, sorted(set(ranks)), hosts, message, remedy))

    def warn(self, kind: str, ranks: Sequence[int], message: str, remedy: str) -> None:
        hosts = self.hosts_of(ranks)
        self.findings.append(Problem("warning", kind, sorted(set(ranks)), hosts, message, remedy))


def blank_report(config: Config, hosts: Sequence[str]) -> Report:
    mesh = {axis: getattr(config.mesh, axis) for axis in ("pp", "tp", "dp")}
    mesh |= {axis: n for axis in ("cp", "ep") if (n := getattr(config.mesh, axis) or 1) > 1}
    devices = [DeviceReading(rank, host) for rank, host in enumerate(hosts)]
    return Report(mesh, config.train.precision, ranks=devices)
