"""V-Half (Qi et al., Pipeline Parallelism with Controllable Memory, arXiv 2405.15362)."""

from collections import deque
from collections.abc import Iterator

from trainer.schedule.actions import Action, ActionKind, Schedule

_PERIOD = 6  # slots, one for the F, the I and the W of each of a stage's two chunks


def v_half(stages: int, microbatches: int, chunks: int) -> Schedule:
    """ZB-V's placement, with forwards held back so that a stage stashes about half as much.

    Every microbatch repeats the first one's slots a period later, and each W takes the next slot
    that is free.
    """
    # With an even number of stages, the backwards would fall on the slots of forwards.
    turn = 3 * stages + (3 if stages % 2 == 0 else 0)

    def order(stage: int) -> Iterator[Action]:
        first = stage
        second = 2 * stages - 1 - stage
        starts: dict[tuple[ActionKind, int], int] = {
            ("F", first): 2 * stage,
            ("F", second): 3 * stages - 2 - stage,
            ("I", second): turn + 2 * stage - 1,
            ("I", first): turn + 3 * stages - 2 - stage,
        }
        slots = {
            start + _PERIOD * n: Action(kind, chunk, n)
            for (kind, chunk), start in starts.items()
            for n in range(microbatches)
        }
        owed: deque[Action] = deque()
        for slot in range(max(slots) + 1):
            if action := slots.get(slot):
                yield action
                if action.kind == "I":
                    owed.append(Action("W", action.chunk, action.microbatch))
            elif owed:
                yield owed.popleft()
        yield from owed

    placement = (*range(stages), *reversed(range(stages)))
    actions = tuple(tuple(order(stage)) for stage in range(stages))
    return Schedule("v_half", microbatches, placement, actions)
