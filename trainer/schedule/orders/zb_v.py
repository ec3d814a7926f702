"""ZB-V (Qi et al., arXiv 2401.10241)."""

from itertools import count

from trainer.schedule.actions import Action, ActionKind, Schedule


def zb_v(stages: int, microbatches: int, chunks: int) -> Schedule:
    """The model runs down the stages and back up, and the backward is split."""
    # The pattern needs this many microbatches. With fewer, the surplus is left out of it.
    full = max(microbatches, 2 * stages - 1)

    def order(stage: int) -> tuple[Action, ...]:
        down = stage
        up = 2 * stages - 1 - stage
        below = stages - stage
        turn_down: list[tuple[ActionKind, int]] = [("F", down), ("I", down), ("W", down)]
        turn_up: list[tuple[ActionKind, int]] = [("F", up), ("I", up), ("W", up)]
        phases: list[tuple[list[tuple[ActionKind, int]], int]] = [
            ([("F", down)], 2 * below - 1),
            ([("F", up), ("F", down)], stage),
            (turn_up, below),
            (turn_down + turn_up, full - stages),
            ([("I", down), ("I", up)], stage),
            ([("I", down), ("W", down)], below),
            ([("W", up)], stage),
            ([("W", down)], stage),
        ]
        numbers = {step: count() for step in turn_down + turn_up}
        actions = (
            Action(*step, next(numbers[step]))
            for pattern, repeats in phases
            for step in pattern * repeats
        )
        return tuple(action for action in actions if action.microbatch < microbatches)

    placement = (*range(stages), *reversed(range(stages)))
    return Schedule("zb_v", microbatches, placement, tuple(map(order, range(stages))))
