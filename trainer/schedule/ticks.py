"""The programs of generation, whose microbatches go round the pipeline.

In a *tick*, each microbatch passes one chunk. One that leaves the head enters the first chunk again
in the next tick, so the pipeline does not drain between tokens.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from trainer.schedule.actions import Action, Program, Receive, Send, Transfer


def ticks_apart(placement: Sequence[int]) -> int:
    """The gap between microbatches at which, one for each stage, no two meet on a stage.

    Where a V turns, a stage has two chunks in a row.
    """
    return 2 if any(a == b for a, b in pairwise(placement)) else 1


def tick_program(placement: Sequence[int], stage: int, chunks: Mapping[int, int]) -> Program:
    """`chunks` has each microbatch's chunk in this tick.

    The last tick's results are transferred first, in one order on all stages.
    """
    actions = [Action("F", chunk, microbatch) for microbatch, chunk in sorted(chunks.items())]
    orders: list[Send | Receive] = []
    for consumer in (action for action in actions if action.chunk):
        producer = consumer._replace(chunk=consumer.chunk - 1)
        source = placement[producer.chunk]
        target = placement[consumer.chunk]
        if source != target and stage in (source, target):
            order = Send if stage == source else Receive
            orders.append(order(Transfer(producer, consumer, source, target)))
    return *orders, *(action for action in actions if placement[action.chunk] == stage)
