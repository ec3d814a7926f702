"""A stage's programs, for steps of any number of microbatches and any trunks among them."""

from collections.abc import Sequence
from functools import lru_cache

from trainer.planning.plan import Layout
from trainer.schedule.actions import Program
from trainer.schedule.trunks import backward_order, renumbered

_MOST_KEPT = 64  # numbers of microbatches
_MOST_FORESTS = 4  # this step's, the next one's and a probe's


class Programs:
    """Each is built and checked at its first use, from the layout alone, so all ranks agree.

    That is done once for each number of microbatches. Trunks only renumber this stage's backwards.
    """

    def __init__(self, layout: Layout, stage: int, on_nccl: bool) -> None:
        resized = lru_cache(2)(layout.with_microbatches)

        def without_trunks(count: int) -> Program:
            return resized(count).step_programs(on_nccl)[stage]

        def forward_only(count: int) -> Program:
            return resized(count).evaluation_programs(on_nccl)[stage]

        def with_trunks(parents: tuple[int, ...]) -> Program:
            order = backward_order(parents, layout.schedule.lead.trunks)
            return renumbered(self._without_trunks(len(parents)), order)

        self._without_trunks = lru_cache(_MOST_KEPT)(without_trunks)
        self._with_trunks = lru_cache(_MOST_FORESTS)(with_trunks)
        self.forward_only = lru_cache(_MOST_KEPT)(forward_only)

    def training(self, count: int, parents: Sequence[int] = ()) -> Program:
        """`parents` are those of this replica's microbatches, if any of them reads a trunk."""
        if max(parents, default=-1) < 0:
            return self._without_trunks(count)
        return self._with_trunks(tuple(parents))
