"""Decides which rank transforms each matrix, and how its values get there and back.

A place in a parameter is an index into its flattened shards, laid end to end in their order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer.models.parameters import ParamSpec
from trainer.optimizers import MatrixRule

_ROUND_VALUES = 2**25  # what an owner takes on at once, unless one matrix is larger
# A round's matrices, their joined shards, and an iteration's input, two squares and result.
ROUND_BUFFERS = 6


class Run(NamedTuple):
    """The places in a parameter that one rank holds."""

    rank: int
    start: int
    stop: int


class Task(NamedTuple):
    """One stored matrix: a parameter, or one expert of it. Fused maps stay together."""

    param: ParamSpec
    start: int
    owner: int
    holders: list[Run]  # every copy of its values, in the order of their starts

    def sources(self) -> Iterator[Run]:
        """Runs that cover the matrix once. Of equal copies, the nearest to the owner is taken."""
        covered = self.start
        for run in sorted(self.holders, key=lambda run: (run.start, abs(run.rank - self.owner))):
            if run.stop > covered:
                yield Run(run.rank, covered, run.stop)
                covered = run.stop


def matrix_values(param: ParamSpec) -> int:
    return math.prod(param.shape[-2:])


def round_values(params: Iterable[ParamSpec]) -> int:
    """The most values that a rank owns in one round, and that it sends or receives at once."""
    return max([_ROUND_VALUES, *map(matrix_values, params)])


def plan_rounds(
    rule: MatrixRule, held: Mapping[ParamSpec, Sequence[Run]], ranks: int
) -> list[list[Task]]:
    """Give each matrix one owner, and divide the owners' work into rounds of bounded size.

    The dearest matrix goes first. It stays on a rank that holds all of it if that rank remains
    within the mean load, and goes to the least loaded rank otherwise.
    """
    costs = {param: sum(rule.flops(*shape) for shape in param.map_shapes) for param in held}
    mean = sum(cost * (p.numel // matrix_values(p)) for p, cost in costs.items()) / ranks
    capacity = round_values(held)
    loads = np.zeros(ranks)
    round_of = [0] * ranks
    filled = [0] * ranks
    rounds: dict[int, list[Task]] = defaultdict(list)
    for param in sorted(held, key=lambda param: (-costs[param], param.shape, param.name)):
        size = matrix_values(param)
        for start, holders in _by_matrix(held[param], size):
            whole = (run.rank for run in holders if run.stop - run.start == size)
            owner = min(whole, key=loads.__getitem__, default=None)
            if owner is None or loads[owner] + costs[param] > max(mean, loads.min() + costs[param]):
                owner = int(loads.argmin())
            loads[owner] += costs[param]
            if filled[owner] + size > capacity:
                round_of[owner] += 1
                filled[owner] = 0
            filled[owner] += size
            rounds[round_of[owner]].append(Task(param, start, owner, holders))
    return list(rounds.values())


def _by_matrix(runs: Sequence[Run], size: int) -> list[tuple[int, list[Run]]]:
    """Cut the runs at the matrices' edges. Return each matrix's first place, with its runs."""
    found = defaultdict(list)
    for rank, start, stop in sorted(runs, key=lambda run: run.start):
        for first in range(start - start % size, stop, size):
            found[first].append(Run(rank, max(start, first), min(stop, first + size)))
    return sorted(found.items())
