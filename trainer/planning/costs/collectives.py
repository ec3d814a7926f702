"""The time that a unit spends on collectives with the other ranks of its stage."""

from typing import NamedTuple

from trainer.config.mesh import Mesh
from trainer.models.blocks.block import Block, Microbatch
from trainer.models.blocks.residual import ResidualBlock
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.table import UnitCost
from trainer.schedule.actions import ChunkCost


class Collectives(NamedTuple):
    """One unit's times for one microbatch."""

    tp: ChunkCost = ChunkCost(0.0, 0.0, 0.0)
    hidden: tuple[float, float] = (0.0, 0.0)  # what an undivided backward hides of tp's I and W
    cp_s: float = 0.0  # in F, and again in I
    ep_s: float = 0.0
    counts_s: float = 0.0  # to share how many tokens each expert gets

    def added_to(self, cost: UnitCost, split: bool) -> ChunkCost:
        reduce_s, regather_s = (0.0, 0.0) if split else self.hidden
        return ChunkCost(
            cost.forward_s + self.tp.forward_s + self.cp_s + self.ep_s + self.counts_s,
            cost.input_grad_s + self.tp.input_grad_s + self.cp_s + self.ep_s - reduce_s,
            cost.weight_grad_s + self.tp.weight_grad_s - regather_s,
        )


def collectives(
    block: Block, hidden: int, batch: Microbatch, mesh: Mesh, rates: Rates, overlap: bool
) -> Collectives:
    """`hidden` is the width of the model, and `overlap` whether tp's run under products."""
    exchanges_s = {"cp": 0.0, "ep": 0.0}
    for axis, size_bytes in block.exchanges(batch):
        exchanges_s[axis] += rates.all_to_all(size_bytes, mesh.axes[axis], mesh.strides[axis])
    found = Collectives(cp_s=exchanges_s["cp"], ep_s=exchanges_s["ep"])
    if block.expert_count:
        # In F alone: ep's ranks exchange their counts, and those of tp and cp add theirs up.
        messages = (mesh.ep > 1) + 2 * (mesh.tp > 1) + 2 * (mesh.cp > 1)
        found = found._replace(counts_s=messages * rates.message_s)
    if mesh.tp == 1 or not block.gathers_over_tp:
        return found
    gather_s = rates.gather(batch.tokens * hidden * batch.value_bytes, mesh.tp)
    sharded = batch.sequence_parallel
    if block.kind == "embedding":
        counts = (2 - sharded, int(sharded), 0)
    elif block.kind == "head":
        counts = (2, 0, 0)
    else:
        counts = (2, 2, int(sharded and any(param.trainable for param in block.params)))
    found = found._replace(tp=ChunkCost(*(n * gather_s for n in counts)))
    if not (overlap and isinstance(block, ResidualBlock) and block.trains(column=True)):
        return found
    # The column projections' input is gathered again under their input-gradient product, and
    # that product's result is summed under their weight-gradient product.
    values = sum(each.inputs * each.outputs for each in block.projections if each.column)
    product_s = 2 * batch.tokens * values / mesh.tp / rates.matmul_flops
    reduce_s = 0.0 if block.stream.frozen else (2 - sharded) * gather_s  # adapters hide nothing
    return found._replace(hidden=(min(reduce_s, product_s), min(found.tp.weight_grad_s, product_s)))
