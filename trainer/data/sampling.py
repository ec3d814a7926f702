"""Chooses the fixed sample of held-out rows that a run is evaluated on."""

import heapq
from collections.abc import Sequence
from fractions import Fraction

_SAMPLED_SEQUENCES = 128


def sample_size(eval_batches: int | None, batch_size: int | None) -> int:
    return eval_batches * batch_size if eval_batches and batch_size else _SAMPLED_SEQUENCES


def quotas(sources: list[tuple[int, Fraction]], count: int) -> list[int]:
    """Shares `count` rows among sources of (size, weight): one each first, then by weight."""
    sizes = [size for size, _ in sources]
    if count >= sum(sizes):
        return sizes
    taken = [0] * len(sources)
    waiting = [(Fraction(0), n) for n in range(len(sources))]
    for _ in range(count):
        _, n = heapq.heappop(waiting)
        size, weight = sources[n]
        taken[n] += 1
        if taken[n] < size:
            heapq.heappush(waiting, (taken[n] / weight, n))
    return taken


def spread(length: int, count: int, files: Sequence[range]) -> list[int]:
    """Choose `count` of `length` rows at even distances, and one row of each file that is short
    enough to be missed. At most half of the sample goes to such files."""
    short = [rows for rows in files if rows and len(rows) * count <= 2 * length]
    middles = sorted({rows[len(rows) // 2] for rows in short})
    reserved = [middles[n] for n in _evenly(len(middles), min(len(middles), count // 2))]
    chosen = []
    passed = 0
    for row in _evenly(length - len(reserved), count - len(reserved)):
        while passed < len(reserved) and reserved[passed] <= row + passed:
            passed += 1
        chosen.append(row + passed)
    return sorted(chosen + reserved)


def _evenly(length: int, count: int) -> list[int]:
    return [(2 * n + 1) * length // (2 * count) for n in range(count)]
