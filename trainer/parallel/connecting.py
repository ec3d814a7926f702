"""Makes NCCL take its buffers at set-up, before the allocator has given the memory to activations.

NCCL connects each algorithm of a group at its first use, and chooses the algorithm by the
collective and its size. So each collective is run at sizes from tiny to large.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, dist.ProcessGroup], object]

_VALUES = tuple(4**power for power in range(0, 13, 2))  # up to 64 MiB of fp32


def _all_reduce(whole: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(whole, group=group)


def _all_gather(whole: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_gather_into_tensor(whole, whole.chunk(group.size())[group.rank()], group)


def _reduce_scatter(whole: Tensor, group: dist.ProcessGroup) -> None:
    dist.reduce_scatter_tensor(whole.chunk(group.size())[group.rank()], whole, group=group)


def _all_to_all(whole: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_to_all_single(torch.empty_like(whole), whole, group=group)


SUMS: tuple[Collective, ...] = (_all_reduce, _all_gather, _reduce_scatter)
EXCHANGES: tuple[Collective, ...] = (_all_to_all,)


def connect(collective: Collective, group: dist.ProcessGroup, device: torch.device) -> None:
    for values in _VALUES:
        share = max(1, values // group.size())
        collective(torch.zeros(share * group.size(), device=device), group)
