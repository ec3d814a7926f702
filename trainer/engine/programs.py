"""A stage's programs, for steps of any number of microbatches."""

from functools import lru_cache

from trainer.planning.plan import Layout
from trainer.schedule.actions import Program

_MOST_KEPT = 64  # numbers of microbatches


class Programs:
    """Each is built and checked at its first use, from the layout alone, so all ranks agree."""

    def __init__(self, layout: Layout, stage: int, on_nccl: bool) -> None:
        resized = lru_cache(2)(layout.with_microbatches)

        def training(count: int) -> Program:
            return resized(count).step_programs(on_nccl)[stage]

        def forward_only(count: int) -> Program:
            return resized(count).evaluation_programs(on_nccl)[stage]

        self.training = lru_cache(_MOST_KEPT)(training)
        self.forward_only = lru_cache(_MOST_KEPT)(forward_only)
