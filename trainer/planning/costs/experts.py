"""What a layer's experts cost a GPU beyond their kernels' arithmetic and traffic."""

import math

from trainer.config.schema import Config
from trainer.models.blocks.block import Block, Microbatch
from trainer.models.blocks.experts import ExpertsBlock
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.table import UnitCost
from trainer.planning.hardware import with_rates

_GROUPED_KERNEL = ("H100", "H200", "H800", "B200")  # other GPUs take one product for each expert
# The grouped kernel takes an expert's rows in tiles. In W they are the dimension that is summed.
_TILE_ROWS = {"F": 128, "I": 128, "W": 64}
# What the host takes for one operation, with Python and autograd. A sparse layer on tensors of a
# few values takes 15 to 20 µs an operation on a CPU, and a launch adds to that.
_HOST_CALL_S = 20e-6
_CALLS_AFTER_WAIT = 15  # those of `nn/mixture.py` from reading the counts to the first product


def with_routing(
    cost: UnitCost, block: Block, batch: Microbatch, config: Config, rates: Rates
) -> UnitCost:
    """Add to the time of the block's kernels. Routing is taken to be even."""
    if not (batch.cuda and block.expert_count):
        return cost
    hardware = with_rates(config)
    has_kernel = any(name in (hardware.gpu_name or "") for name in _GROUPED_KERNEL)
    is_grouped = has_kernel and batch.value_bytes == 2
    seconds = {"F": cost.forward_s, "I": cost.input_grad_s, "W": cost.weight_grad_s}
    rows = batch.local_tokens * block.active_share * batch.ep  # of one expert
    for param in (p for p in block.params if p.is_expert and len(p.shape) == 3):
        experts, *matrix = param.largest_shard(batch.ep)
        row_s = 2 * math.prod(matrix) / rates.matmul_flops
        for phase in "FIW" if param.trainable else "FI":
            tile = _TILE_ROWS[phase]
            wasted_s = max(tile / 2, tile - rows) * row_s
            launch_s = 0.0 if is_grouped else max(rates.kernel_s, _HOST_CALL_S - rows * row_s)
            # The host reads the two events that time the product while the device idles.
            seconds[phase] += experts * (wasted_s + launch_s) + 2 * rates.kernel_s
    if isinstance(block, ExpertsBlock):  # its router's products take no tensor cores
        flops = block.router_flops * batch.local_tokens
        fp32_flops = hardware.fp32_tflops * 1e12 * hardware.matmul_efficiency  # type: ignore[operator]
        for phase in "FI" if block.stream.frozen else "FIW":
            seconds[phase] += flops / fp32_flops - flops / rates.matmul_flops
    if batch.ep > 1 or not is_grouped:
        # The host waits for the counts. The device then runs dry until the first product, and the
        # host has no lead left to hide its own time behind.
        seconds["F"] += _CALLS_AFTER_WAIT * max(0.0, _HOST_CALL_S - rates.kernel_s)
        calls = sum(kernel.calls for kernel in block.kernels(batch) if kernel.phase == "F")
        seconds["F"] = max(seconds["F"], calls * _HOST_CALL_S)
    return UnitCost(seconds["F"], seconds["I"], seconds["W"], cost.selective_s)
