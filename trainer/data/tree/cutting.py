"""Cuts a step's documents into runs of about equal cost.

A run's first document is computed whole. Each later one adds only what it does not share.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_PRECISION = 1.005  # of the search for the cheapest limit


class RunSizes:
    """The tokens or the cost of any run of documents."""

    def __init__(self, whole: NDArray[np.number], added: NDArray[np.number]) -> None:
        sums = np.cumsum(added)
        self._sums = sums.tolist()
        self._origins = (sums - whole).tolist()
        self.total = float(whole[:1].sum() + added[1:].sum())

    def __len__(self) -> int:
        return len(self._sums)

    def stop(self, start: int, limit: float) -> int:
        """Return the end of the longest run within `limit`. It has at least one document."""
        return bisect_right(self._sums, self._origins[start] + limit, start + 1)


def fewest_runs(limits: Sequence[tuple[RunSizes, float]], most: int | None = None) -> list[int]:
    """Return the edges of the fewest runs within all limits, or give up after `most` runs."""
    documents = len(limits[0][0])
    edges = [0]
    while edges[-1] < documents and (most is None or len(edges) <= most):
        edges.append(min([sizes.stop(edges[-1], limit) for sizes, limit in limits]))
    return edges


def even_runs(costs: RunSizes, count: int, limits: Sequence[tuple[RunSizes, float]]) -> list[int]:
    """Return the edges of at most `count` runs, whose dearest is as cheap as `limits` allow."""
    low = costs.total / count / 4  # single documents may exceed a limit, and so make room
    high = costs.total + 1
    best = fewest_runs([(costs, high), *limits])
    while high > max(low, 1) * _PRECISION:
        middle = (max(low, 1) * high) ** 0.5
        edges = fewest_runs([(costs, middle), *limits], count)
        if edges[-1] == len(costs):
            high = middle
            best = edges
        else:
            low = middle
    return best
