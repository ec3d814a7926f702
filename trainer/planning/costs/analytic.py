"""Unit times from the hardware's rates: every kernel pays for its arithmetic and its traffic."""

from trainer.config.schema import Config
from trainer.models.blocks.block import Block, Microbatch
from trainer.models.emulated import EmulatedBlock
from trainer.models.units import ModelSpec
from trainer.optimizers import optimizer_of
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.table import Profile, UnitCost

_GRADIENT_ACCESSES = 4  # of each value, for the norm, the clipping and the clearing


def analytic_profile(config: Config, model: ModelSpec, batch: Microbatch) -> Profile:
    """Estimate what the profiler would measure, which leaves out collectives and exchanges."""
    rates = Rates.of(config)
    values: float = _GRADIENT_ACCESSES + optimizer_of(config.optim).accesses
    values += 1.5 * (batch.value_bytes == 2)  # for rounding the master into the weight
    units = {key: _cost(block, batch, rates) for key, block in model.blocks.items()}
    return Profile(units, 4 * values / rates.memory_bytes)


def _cost(block: Block, batch: Microbatch, rates: Rates) -> UnitCost:
    if isinstance(block, EmulatedBlock):
        return UnitCost(*block.seconds)
    seconds = dict.fromkeys("FIW", 0.0)
    selective_s = 0.0
    windowed = (getattr(block, "window", None) or batch.seq_len) < batch.seq_len
    attention_flops = rates.window_flops if windowed else rates.attention_flops
    for kernel in block.kernels(batch):
        if kernel.flash:
            taken_s = kernel.flops / attention_flops
        else:
            taken_s = kernel.calls * rates.kernel(kernel.moved_bytes, kernel.flops)
        seconds[kernel.phase] += taken_s
        selective_s += taken_s * kernel.selective
    if block.kind == "head":  # it finishes its gradients in the forward
        return UnitCost(sum(seconds.values()), 0.0, 0.0)
    return UnitCost(seconds["F"], seconds["I"], seconds["W"], selective_s)
