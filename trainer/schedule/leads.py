"""Gives any order a longer lead of its forwards over its backwards.

Build the order for more microbatches, and call its places *slots*. Each chunk then runs microbatch
n's forward in slot n + a and its backward in slot n + b, and skips the other slots. While these
shifts never shrink along a microbatch's way, no action comes before its input, so the new order
cannot deadlock where the old one does not.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from trainer.schedule.actions import Action, Lead, Schedule


def led(order: Callable[[int], Schedule], microbatches: int, lead: Lead) -> Schedule:
    """`order` builds the plain schedule for a number of microbatches."""
    # A link's lead is shared between its two directions.
    outward = [extra // 2 for extra in lead.links]
    homeward = [extra - out for extra, out in zip(lead.links, outward, strict=True)]
    turn = sum(outward) + min(lead.trunks, microbatches - 1)
    plain = order(microbatches + turn + sum(homeward))
    boundaries = len(plain.placement) - 1
    if len(lead.links) not in (0, boundaries):
        raise ValueError(f"{len(lead.links)} leads for {boundaries} chunk boundaries")
    forward_shifts = list(accumulate(outward or [0] * boundaries, initial=0))
    backward_shifts = list(accumulate(homeward[::-1] or [0] * boundaries, initial=turn))[::-1]

    def shifted(slots: tuple[Action, ...]) -> tuple[Action, ...]:
        actions = (
            Action(kind, chunk, slot - (forward_shifts if kind == "F" else backward_shifts)[chunk])
            for kind, chunk, slot in slots
        )
        return tuple(action for action in actions if 0 <= action.microbatch < microbatches)

    actions = tuple(map(shifted, plain.actions))
    return replace(plain, microbatches=microbatches, actions=actions, lead=lead)
