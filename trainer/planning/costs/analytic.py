"""Unit times from the hardware's rates: every kernel pays for its arithmetic and its traffic."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainer.config.schema import Config
from trainer.losses.registry import loss_of
from trainer.models.blocks.block import Block, Microbatch, TreeSize
from trainer.models.emulated import EmulatedBlock
from trainer.models.units import ModelSpec
from trainer.optimizers import optimizer_of
from trainer.planning.costs.experts import with_routing
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.table import Profile, UnitCost

_GRADIENT_ACCESSES = 4  # of each value, for the norm, the clipping and the clearing


def analytic_profile(config: Config, model: ModelSpec, batch: Microbatch) -> Profile:
    """Estimate what the profiler would measure, which leaves out collectives and exchanges."""
    rates = Rates.of(config)
    values: float = _GRADIENT_ACCESSES + optimizer_of(config.optim).accesses
    values += 1.5 * (batch.value_bytes == 2)  # for rounding the master into the weight
    trains_head = any(param.trainable for param in model.units[-1].params)
    head_passes = 2 if trains_head and loss_of(config.loss).needs_whole_examples else 1
    units = {
        key: with_routing(_cost(block, batch, rates, head_passes), block, batch, config, rates)
        for key, block in model.blocks.items()
    }
    return Profile(units, 4 * values / rates.memory_bytes)


def shares_by_cause(config: Config, model: ModelSpec, batch: Microbatch) -> dict[str, float]:
    """What the units' time on a microbatch is spent on. The shares add up to 1."""
    rates = Rates.of(config)
    profile = analytic_profile(config, model, batch)
    seconds: dict[str, float] = defaultdict(float)
    for key, count in Counter(unit.cost_key for unit in model.units).items():
        block = model.blocks[key]
        kernels = [kernel for kernel in block.kernels(batch) if not kernel.flash]
        launches_s = rates.kernel_s * sum(kernel.calls for kernel in kernels)
        traffic_s = sum(each.calls * each.moved_bytes for each in kernels) / rates.memory_bytes
        kernels_s = _cost(block, batch, rates, head_passes=1).whole_s
        routing_s = profile.units[key].whole_s - kernels_s if block.expert_count else 0.0
        seconds["arithmetic"] += count * (kernels_s - launches_s - traffic_s)
        seconds["starting many small kernels"] += count * launches_s
        seconds["memory traffic"] += count * traffic_s
        seconds["the experts' small products and the host's waits"] += count * routing_s
    return {cause: own_s / sum(seconds.values()) for cause, own_s in seconds.items()}


def rescaled(
    units: Sequence[UnitCost], config: Config, model: ModelSpec, old: Microbatch, new: Microbatch
) -> tuple[UnitCost, ...]:
    """Carry times that were measured on one microbatch to another, by the hardware's rates."""
    before = analytic_profile(config, model, old).units
    after = analytic_profile(config, model, new).units

    def scaled(cost: UnitCost, key: str) -> UnitCost:
        whole = after[key].whole_s / before[key].whole_s if before[key].whole_s else 1.0
        times = zip(cost.to_json(), before[key].to_json(), after[key].to_json(), strict=True)
        return UnitCost(*(time * (b / a if a else whole) for time, a, b in times))

    return tuple(scaled(cost, unit.cost_key) for cost, unit in zip(units, model.units, strict=True))


def tree_flops(model: ModelSpec, seq_len: int, tree: TreeSize) -> float:
    """The forward's FLOPs as MFU counts them: attention twice, as if it were not causal."""
    row = Microbatch(1, seq_len, 4)
    batch = row.holding(tree)

    def attention(block: Block, size: Microbatch) -> float:
        return 2 * sum(k.flops for k in block.kernels(size) if k.flash and k.phase == "F")

    def flops(block: Block) -> float:
        tokens = tree.targets if block.kind == "head" else tree.tokens
        as_rows = tokens * block.flops(seq_len)
        return as_rows + attention(block, batch) - batch.sequences * attention(block, row)

    by_key = {key: flops(block) for key, block in model.blocks.items()}
    return sum(by_key[unit.cost_key] for unit in model.units)


def _cost(block: Block, batch: Microbatch, rates: Rates, head_passes: int) -> UnitCost:
    """`head_passes` is how often the head computes its logits."""
    if isinstance(block, EmulatedBlock):
        return UnitCost(*block.seconds)
    seconds = dict.fromkeys("FIW", 0.0)
    selective_s = 0.0
    windowed = (getattr(block, "window", None) or batch.seq_len) < batch.seq_len
    attention_flops = rates.window_flops if windowed or batch.tree else rates.attention_flops
    for kernel in block.kernels(batch):
        if kernel.flash:
            taken_s = kernel.flops / attention_flops
        else:
            taken_s = kernel.calls * rates.kernel(kernel.moved_bytes, kernel.flops)
        seconds[kernel.phase] += taken_s
        selective_s += taken_s * kernel.selective
    if block.kind == "head":  # it finishes its gradients in the forward
        return UnitCost(head_passes * seconds["F"] + seconds["I"] + seconds["W"], 0.0, 0.0)
    return UnitCost(seconds["F"], seconds["I"], seconds["W"], selective_s)
