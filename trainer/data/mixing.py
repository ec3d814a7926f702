"""Which source of a mixture each position of the stream is drawn from."""

import math
from collections.abc import Sequence
from fractions import Fraction


def draws(weights: list[Fraction], source: int, first: int, count: int) -> list[tuple[int, int]]:
    """Return for each position its source, and how often that source has been drawn before.

    The sources are halved again and again, and of any first n positions a half gets its share of
    n, rounded. So no position depends on a count kept from earlier ones.
    """
    if len(weights) == 1 or not count:
        return [(source, draw) for draw in range(first, first + count)]
    middle = len(weights) // 2
    taken = _first_half(weights, range(first, first + count + 1))
    here = taken[-1] - taken[0]
    left = iter(draws(weights[:middle], source, taken[0], here))
    right = iter(draws(weights[middle:], source + middle, first - taken[0], count - here))
    return [next(left if taken[n + 1] > taken[n] else right) for n in range(count)]


def drawn(weights: list[Fraction], positions: int) -> list[int]:
    """Return how often each source is drawn in the first so many positions."""
    if len(weights) == 1:
        return [positions]
    middle = len(weights) // 2
    (taken,) = _first_half(weights, [positions])
    return drawn(weights[:middle], taken) + drawn(weights[middle:], positions - taken)


def most_draws(weights: list[Fraction], source: int, count: int) -> int:
    """Bound how often a source is drawn in any `count` consecutive positions."""
    share = math.ceil(count * weights[source] / sum(weights))
    halvings = (len(weights) - 1).bit_length()  # each may round the share up by one
    return min(count, share + halvings)


def _first_half(weights: list[Fraction], positions: Sequence[int]) -> list[int]:
    """Return how many of the first n positions go to the first half of the sources, for each n."""
    own, whole = (sum(weights[: len(weights) // 2]) / sum(weights)).as_integer_ratio()
    return [(2 * n * own + whole) // (2 * whole) for n in positions]
