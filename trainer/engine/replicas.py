"""Parameters that several tp ranks hold, and whose gradients those ranks must therefore share."""

import torch
import torch.distributed as dist

from trainer.config.mesh import Mesh
from trainer.nn.gradients import accumulator
from trainer.nn.unit import Workshop


def neighbour_group(mesh: Mesh, size: int) -> dist.ProcessGroup:
    """The run of `size` consecutive ranks that holds this one. Every rank must call this."""
    runs = [list(range(start, start + size)) for start in range(0, mesh.size, size)]
    return dist.new_subgroups_by_enumeration(runs)[0]


class Replicas:
    def __init__(self, shop: Workshop, mesh: Mesh) -> None:
        self._shop = shop
        sizes = {p.copies(mesh.tp) for p in shop.model.params.values() if p.trainable} - {1}
        self.groups = {
            size: shop.tp.group if size == mesh.tp else neighbour_group(mesh, size)
            for size in sorted(sizes)
        }

    def sum_gradients(self) -> None:
        """One collective per group, whose result keeps the copies identical to the bit."""
        shop, tp = self._shop, self._shop.tp
        for size, group in self.groups.items():
            totals = []
            for name, param in shop.parameters.items():
                spec = shop.model.params[name]
                if spec.trainable and spec.copies(tp.size) == size:
                    totals.append(accumulator(param).view(-1))
                    if spec.sees_all_features and not tp.sequence_parallel and tp.rank:
                        totals[-1].zero_()  # every rank has computed the whole gradient
            if totals:
                flat = torch.cat(totals)
                dist.all_reduce(flat, group=group)
                torch._foreach_copy_(totals, flat.split([len(total) for total in totals]))
