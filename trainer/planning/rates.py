"""How long the hardware takes for one kernel, transfer or collective."""

from dataclasses import dataclass

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.planning.hardware import best_precision, with_rates


def value_bytes(config: Config) -> int:
    precision = config.train.precision
    if precision == "auto":
        precision = best_precision(config)
    return 2 if precision == "bf16" else 4


@dataclass(frozen=True)
class Rates:
    """The FLOPs and bytes per second that are reached in practice, and the fixed costs."""

    matmul_flops: float
    attention_flops: float
    memory_bytes: float
    intra_node_bytes: float
    inter_node_bytes: float
    devices_per_node: int
    kernel_s: float
    message_s: float

    @classmethod
    def of(cls, config: Config) -> "Rates":
        given = vars(with_rates(config))
        tensor_cores = value_bytes(config) == 2 and given["peak_tflops"]
        flops = (tensor_cores or given["fp32_tflops"]) * 1e12
        bandwidth = given["bandwidth_efficiency"] * 1e9
        return cls(
            matmul_flops=flops * given["matmul_efficiency"],
            attention_flops=flops * given["attention_efficiency"],
            memory_bytes=given["memory_gb_per_s"] * bandwidth,
            intra_node_bytes=given["intra_node_gb_per_s"] * bandwidth,
            inter_node_bytes=given["inter_node_gb_per_s"] * bandwidth,
            devices_per_node=given["devices_per_node"],
            kernel_s=given["kernel_us"] / 1e6,
            message_s=given["message_us"] / 1e6,
        )

    def kernel(self, moved_bytes: float, flops: float = 0.0) -> float:
        """Arithmetic and memory traffic add up, so thin matrices fall short of the peak."""
        return self.kernel_s + moved_bytes / self.memory_bytes + flops / self.matmul_flops

    def gather(self, whole_bytes: float, ranks: int, stride: int = 1) -> float:
        """An all-gather or reduce-scatter among ranks `stride` apart. An all-reduce is both."""
        if ranks == 1:
            return 0.0
        rate = self.intra_node_bytes
        if ranks * stride > self.devices_per_node:
            # The members within a node each bring their own link to the network.
            rate = min(rate, self.inter_node_bytes * max(1, self.devices_per_node // stride))
        return self.message_s + whole_bytes * (ranks - 1) / ranks / rate

    def send(self, size_bytes: float, mesh: Mesh, source: int, target: int) -> float:
        """A transfer between two stages, on the slowest of the links that join their ranks."""
        first, last = mesh.rank(min(source, target)), mesh.rank(max(source, target) + 1) - 1
        near = first // self.devices_per_node == last // self.devices_per_node
        rate = self.intra_node_bytes if near else self.inter_node_bytes
        return self.message_s + size_bytes / rate
