"""The microbatches of generation keep every stage busy."""

import pytest

from trainer.schedule import registry
from trainer.schedule.actions import Action
from trainer.schedule.ticks import tick_program, ticks_apart


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb_v", "v_half"])
def test_each_stage_runs_one_chunk_in_every_tick(name, stages):
    placement = registry.build(name, stages, 2 * stages).placement
    gap = ticks_apart(placement)
    for tick in range(len(placement)):
        chunks = {number: (tick - number * gap) % len(placement) for number in range(stages)}
        for stage in range(stages):
            program = tick_program(placement, stage, chunks)
            assert sum(isinstance(order, Action) for order in program) == 1
