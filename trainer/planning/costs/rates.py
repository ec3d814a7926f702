"""How long the hardware takes for one kernel, transfer or collective."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.planning.hardware import best_precision, with_rates

# Attention kernels on Hopper, over FlashAttention-2. Shah et al. (arXiv 2407.08608) measured, for
# 8K tokens and heads of 128, these TFLOP/s in the causal forward and in the backward:
# FlashAttention-2 333 and 318, cuDNN 529 and 518, FlashAttention-3 602 and 559.
_CUDNN = 1.62
_FLASH_3 = 1.77
_HOPPER = ("H100", "H200", "H800")


@cache
def _has_flash_3() -> bool:
    return find_spec("flash_attn_interface") is not None


def attention_gain(gpu_name: str | None, whole_sequences: bool) -> float:
    """How much faster than FlashAttention-2 the kernel is that serves attention in bf16."""
    if not any(name in (gpu_name or "") for name in _HOPPER):
        return 1.0
    return _CUDNN if whole_sequences else _FLASH_3 if _has_flash_3() else 1.0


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
    window_flops: float  # of attention within a sliding window, which cuDNN does not serve
    memory_bytes: float
    intra_node_bytes: float
    inter_node_bytes: float
    devices_per_node: int
    kernel_s: float
    message_s: float
    host_bytes: float  # between a device and its host

    @classmethod
    def of(cls, config: Config) -> "Rates":
        given = vars(with_rates(config))
        tensor_cores = value_bytes(config) == 2 and given["peak_tflops"]
        flops = (tensor_cores or given["fp32_tflops"]) * 1e12
        bandwidth = given["bandwidth_efficiency"] * 1e9
        name = given["gpu_name"] if tensor_cores else None
        usual = attention_gain(name, not config.data.document_mask)
        packed = attention_gain(name, False)
        return cls(
            matmul_flops=flops * given["matmul_efficiency"],
            attention_flops=flops * min(1.0, given["attention_efficiency"] * usual),
            window_flops=flops * min(1.0, given["attention_efficiency"] * packed),
            memory_bytes=given["memory_gb_per_s"] * bandwidth,
            intra_node_bytes=given["intra_node_gb_per_s"] * bandwidth,
            inter_node_bytes=given["inter_node_gb_per_s"] * bandwidth,
            devices_per_node=given["devices_per_node"],
            kernel_s=given["kernel_us"] / 1e6,
            message_s=given["message_us"] / 1e6,
            host_bytes=given["host_gb_per_s"] * 1e9,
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

    def all_to_all(self, size_bytes: float, ranks: int, stride: int = 1) -> float:
        """Each rank sends an equal part to every other, within its node and beyond it at once."""
        if ranks == 1:
            return 0.0
        near = min(ranks, max(1, self.devices_per_node // stride))
        slower = max((near - 1) / self.intra_node_bytes, (ranks - near) / self.inter_node_bytes)
        return self.message_s + size_bytes / ranks * slower

    def send(self, size_bytes: float, mesh: Mesh, source: int, target: int) -> float:
        """A transfer between two stages, on the slowest of the links that join their ranks."""
        first = mesh.rank(min(source, target))
        last = mesh.rank(max(source, target) + 1) - 1
        near = first // self.devices_per_node == last // self.devices_per_node
        rate = self.intra_node_bytes if near else self.inter_node_bytes
        return self.message_s + size_bytes / rate
