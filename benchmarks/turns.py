"""Contenders take turns, so that the machine's drift slows them all alike."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from trainer.parallel.world import World

T = TypeVar("T")


class Turns(NamedTuple):
    """One contender's times and results, round by round."""

    seconds: list[float]
    results: list[Any]


def in_turn(contenders: Iterable[T], number: int) -> list[T]:
    """The order of a round. Every other one goes backwards, so that nobody is always first."""
    order = list(contenders)
    return order if number % 2 else order[::-1]


def take_turns(
    contenders: Iterable[T],
    work: Callable[[T, int], Any],
    rounds: int,
    world: World | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[T, Turns]:
    """Time `work(contender, number)` in `rounds` rounds, after round 1, which only warms up.

    With a `world`, the ranks begin each turn together, and its time is the slowest rank's.
    """
    taken = {contender: Turns([], []) for contender in contenders}
    for number in range(1, rounds + 2):
        for contender in in_turn(taken, number):
            if world:
                world.barrier()
            began = clock()
            result = work(contender, number)
            seconds = clock() - began
            if number > 1:
                taken[contender].seconds.append(
                    max(world.all_gather(seconds)) if world else seconds
                )
                taken[contender].results.append(result)
    return taken


def time_ratios(numerator: Turns, denominator: Turns) -> list[float]:
    """One contender's time over another's, in each round."""
    return [a / b for a, b in zip(numerator.seconds, denominator.seconds, strict=True)]
