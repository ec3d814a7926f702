"""Ways to cut a row of units into chunks. A cut is given by its bounds, from 0 to all units."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, combinations, pairwise
from math import ceil, comb

import numpy as np

from trainer.models.units import ModelSpec

Bounds = tuple[int, ...]

_MOST_LISTED = 20_000
_MOST_NEIGHBOUR_BOUNDS = 60_000
_EVEN_CHUNKS = 0.1  # the weight of even chunks, beside that of even stages


def uniform(model: ModelSpec, placement: Sequence[int]) -> Bounds:
    """Equal layers per stage and then per chunk, or equal units where there are too few layers."""
    units = len(model.units)
    chunks = len(placement)
    stages = max(placement) + 1
    for step in (model.units_per_layer, 1):
        if chunks <= (count := (units - 2) // step):
            shares = [iter(_shares(own, chunks // stages)) for own in _shares(count, stages)]
            ends = accumulate(next(shares[stage]) for stage in placement[:-1])
            return (0, *(1 + step * end for end in ends), units)
    return (0, *accumulate(_shares(units, chunks)))


def _shares(count: int, parts: int) -> list[int]:
    """Divide `count` into nearly equal parts, with the larger ones spread evenly."""
    return [b - a for a, b in pairwise(ceil(n * count / parts) for n in range(parts + 1))]


def min_max(
    start: Bounds, weight: Callable[[int, int, int], float], earliest: Sequence[int] = ()
) -> Bounds:
    """The exact cut into as many parts as `start` has whose heaviest part is lightest.

    Once `weight(part, first, stop)` exceeds the heaviest part of `start`, it must do so for every
    later `stop`. `earliest` gives the lowest bounds that are worth trying.
    """
    parts = len(start) - 1
    units = start[-1]
    cap = max(weight(part, start[part], start[part + 1]) for part in range(parts))
    # By where the parts so far end: their heaviest, the sum of their squares, and their bounds.
    best: dict[int, tuple[float, float, Bounds]] = {0: (0.0, 0.0, (0,))}
    for part in range(parts):
        earlier = best
        best = {}
        for first, (heaviest, squares, bounds) in earlier.items():
            lowest = max(first + 1, earliest[part + 1] if earliest else 0)
            for stop in range(lowest, units - (parts - 1 - part) + 1):
                if (own := weight(part, first, stop)) > cap:
                    break
                key = (max(heaviest, own), squares + own * own)
                if stop not in best or key < best[stop][:2]:
                    best[stop] = (*key, (*bounds, stop))
    return best[units][2] if units in best else start


def balanced(times: Sequence[float], placement: Sequence[int], slowness: Sequence[float]) -> Bounds:
    """A quick cut whose stages take about equally long, and whose chunks are not far apart."""
    chunks = len(placement)
    units = len(times)
    ends = np.cumsum([0.0, *times])
    slow = np.array(slowness)[list(placement)]
    owner = np.eye(len(slowness))[list(placement)]
    bounds = [0]
    for chunk, share in enumerate(np.cumsum(1 / slow)[:-1] / (1 / slow).sum(), start=1):
        nearest = int(np.abs(ends - share * ends[-1]).argmin())
        bounds.append(min(max(nearest, bounds[-1] + 1), units - (chunks - chunk)))
    best = (*bounds, units)
    while True:
        rows = np.vstack([best, neighbours(best)])
        own = np.diff(ends[rows]) * slow
        spread = (own @ owner) ** 2 @ (1 / np.array(slowness)) + _EVEN_CHUNKS * own**2 @ (1 / slow)
        if spread.min() >= spread[0] * (1 - 1e-9):
            return best
        best = tuple(rows[spread.argmin()].tolist())


def every(units: int, chunks: int) -> np.ndarray | None:
    """All cuts, one to a row, where they are few enough to list."""
    return _listed(units, chunks) if comb(units - 1, chunks - 1) <= _MOST_LISTED else None


@cache
def _listed(units: int, chunks: int) -> np.ndarray:
    return np.array([(0, *inner, units) for inner in combinations(range(1, units), chunks - 1)])


def neighbours(bounds: Bounds) -> np.ndarray:
    """The cuts in which one chunk hands one or two units' worth to another."""
    rows = bounds + _moves(len(bounds) - 1)
    return rows[(np.diff(rows) > 0).all(axis=1)]


@cache
def _moves(chunks: int) -> np.ndarray:
    reach = max(1, _MOST_NEIGHBOUR_BOUNDS // (4 * chunks * chunks))
    index = np.arange(chunks + 1)
    runs = [
        (first <= index) & (index < stop)
        for first in range(1, chunks)
        for stop in range(first + 1, min(first + reach, chunks) + 1)
    ]
    moves = [run * step for step in (1, -1, 2, -2) for run in runs]
    return np.array(moves, dtype=int).reshape(-1, chunks + 1)
