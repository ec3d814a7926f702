"""How long the hardware takes for one kernel, transfer or collective."""

from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.planning.hardware import best_precision, with_rates
from trainer.planning.network import Network

# Attention kernels on Hopper, over FlashAttention-2. Shah et al. (arXiv 2407.08608) measured, for
# 8K tokens and heads of 128, these TFLOP/s in the causal forward and in the backward:
# FlashAttention-2 333 and 318, cuDNN 529 and 518, FlashAttention-3 602 and 559.
_CUDNN = 1.62
_FLASH_3 = 1.77
_HOPPER = ("H100", "H200", "H800")
# On a B200, MooreThreads/SimuMax times cuDNN at about 0.38 of the peak, for 4K causal tokens.
_CUDNN_ON_BLACKWELL = 2.2


@cache
def _has_flash_3() -> bool:
    return find_spec("flash_attn_interface") is not None


@cache
def _has_flash_4() -> bool:
    return any(metadata.distributions(name="flash-attn-4"))


def attention_gain(gpu_name: str | None, whole_sequences: bool) -> float:
    """How much faster than FlashAttention-2 the kernel is that serves attention in bf16."""
    if "B200" in (gpu_name or ""):
        return _CUDNN_ON_BLACKWELL if whole_sequences or _has_flash_4() else 1.0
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
    network: Network
    kernel_s: float
    message_s: float
    hop_s: float  # of each step of a ring
    host_bytes: float  # between a device and its host

    @classmethod
    def of(cls, config: Config) -> "Rates":
        given = vars(hardware := with_rates(config))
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
            network=Network.of(hardware),
            kernel_s=given["kernel_us"] / 1e6,
            message_s=given["message_us"] / 1e6,
            hop_s=(given["hop_us"] or 0.0) / 1e6,
            host_bytes=given["host_gb_per_s"] * 1e9,
        )

    def kernel(self, moved_bytes: float, flops: float = 0.0) -> float:
        """Arithmetic and memory traffic add up, so thin matrices fall short of the peak."""
        return self.kernel_s + moved_bytes / self.memory_bytes + flops / self.matmul_flops

    def gather(self, whole_bytes: float, ranks: int, stride: int = 1) -> float:
        """An all-gather or reduce-scatter among ranks `stride` apart. An all-reduce is both."""
        if ranks == 1:
            return 0.0
        network = self.network
        rate = network.within_bytes_per_s
        delay_s = self.message_s
        if link := network.slowest_within(ranks * stride):
            # A ring leaves a node once, with the share of the network that its members there have.
            members = max(1, network.largest // stride)
            rate = min(rate, network.device_bytes_per_s(link) * members)
            delay_s = link.delay_s
        return delay_s + (ranks - 1) * self.hop_s + whole_bytes * (ranks - 1) / ranks / rate

    def all_to_all(self, size_bytes: float, ranks: int, stride: int = 1) -> float:
        """Each rank sends an equal part to every other, within its node and beyond it at once."""
        if ranks == 1:
            return 0.0
        network = self.network
        if not (link := network.slowest_within(ranks * stride)):
            return self.message_s + size_bytes / ranks * ((ranks - 1) / network.within_bytes_per_s)
        near = max(1, min(network.sizes) // stride)
        if near >= ranks:  # the group would fit in a node, but lies in two
            near = ranks // 2
        within = (near - 1) / network.within_bytes_per_s
        beyond = (ranks - near) / network.device_bytes_per_s(link)
        return link.delay_s + size_bytes / ranks * max(within, beyond)

    def send(self, size_bytes: float, mesh: Mesh, source: int, target: int) -> float:
        """A transfer between two stages, on the slowest of the links that join their ranks."""
        path = self.network.path(mesh, source, target)
        return path.delay_s + size_bytes / path.bytes_per_s

    def copy(self, size_bytes: float) -> float:
        """What a transfer costs a CPU's core at each end, however slow its link is."""
        return self.message_s + size_bytes / self.network.within_bytes_per_s
