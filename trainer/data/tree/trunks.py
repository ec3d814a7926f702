"""Cuts a step's tree into microbatches that borrow their past from open trunks.

A *piece* is a document, or an example that must stay whole. A microbatch takes the next pieces up
to an equal share of the remaining cost, and prefers to stop where the next one reads little of it.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.data.documents import Counts
from trainer.data.tree.batching import Batching
from trainer.data.tree.cutting import RunSizes, even_runs

_UNEVENNESS = 0.5  # what a token above or below the share costs, beside one that is computed again
_LEVEL_DISCOUNT = 0.25  # on a lent token, for each level that is left below the bound
_HASTES = (1.0, 1.0, 1.03, 1.1)  # the factors on the share in successive attempts
_EVEN_ENOUGH = 1.05  # the dearest microbatch over the mean
_LOOKAHEAD = 8  # microbatches


class Pieces(NamedTuple):
    """Each array has a value for each piece. Positions are those of its first document."""

    shared: Counts  # the nodes that it has in common with the piece before
    forks: Counts  # and those that all its documents have in common
    tokens: tuple[Counts, Counts]  # with those shared nodes, and without
    costs: tuple[np.ndarray, np.ndarray]  # likewise
    untrained: Counts  # its targets are taken to follow so many nodes
    last_cuts: Counts  # the last position at which it may be sliced, or 0


class Cuts(NamedTuple):
    depths: Counts  # of each document, or piece: the nodes that it does not compute itself
    edges: Counts  # (replicas, count + 1): the one before or in which each cut lies
    into: Counts  # likewise: how many nodes of its chain precede the cut
    parents: Counts  # (replicas, count)
    # For each microbatch and each of its open trunks: up to where its past is held so far.
    reaches: Sequence[Sequence[tuple[int, ...]]]

    @property
    def microbatches(self) -> int:
        return self.parents.shape[1]


class _Table:
    """The sizes of any run of pieces. `*_sums[n]` adds up the pieces before n."""

    def __init__(self, pieces: Pieces, batching: Batching, firsts: Sequence[int]) -> None:
        self.batching = batching
        self.pieces = pieces
        self.shared = np.append(pieces.shared, 0)
        self.shared[list(firsts)] = 0
        # How much of the path that enters a piece still is the path that enters the next one.
        self.kept_path = np.minimum(pieces.forks, self.shared[1:])
        self.token_sums = np.append(0, np.cumsum(pieces.tokens[1]))
        self.cost_sums = np.append(0.0, np.cumsum(pieces.costs[1]))
        # Bisecting these is faster than `searchsorted`, and they give Python's numbers.
        self.token_view = memoryview(self.token_sums)  # type: ignore[arg-type]
        self.cost_view = memoryview(self.cost_sums)  # type: ignore[arg-type]
        self.limit = batching.token_limit or int(pieces.tokens[0].sum()) + batching.length_multiple
        self.tokens_per_cost = max(1, self.token_view[-1]) / max(1, self.cost_view[-1])

    def prefix_cost(self, piece: int, nodes: int) -> float:
        batching = self.batching
        targets = max(0, nodes - self.pieces.untrained.item(piece))
        pairs = nodes * (nodes + 1) / 2
        return nodes + batching.pair_cost * pairs + batching.target_cost * targets

    def origins(self, piece: int, start: int) -> tuple[int, float]:
        """Return what to subtract from the sums for a run that starts at a position of a piece."""
        tokens = self.pieces.tokens[0].item(piece) - start
        cost = self.pieces.costs[0].item(piece) - self.prefix_cost(piece, start)
        return self.token_view[piece + 1] - tokens, self.cost_view[piece + 1] - cost

    def slice_limit(self, piece: int) -> int:
        """A piece that the open trunks could not hold otherwise gets slices above the limit."""
        multiple = self.batching.length_multiple
        least = self.pieces.tokens[0].item(piece) / (self.batching.open_trunks + 1)
        return max(self.limit, math.ceil(least / multiple) * multiple)

    def for_trunks(self, piece: int, size: int, with_shared: bool) -> int:
        """Return the position up to which trunks must hold a piece, for its last slice to have
        `size` tokens at most. If asked, they also hold what the next piece reads."""
        position = self.pieces.tokens[0].item(piece) - size
        if with_shared:
            position = max(position, self.kept_path.item(piece))
        return min(position, self.pieces.last_cuts.item(piece))


class _Cut(NamedTuple):
    penalty: float
    piece: int
    position: int  # inside that piece, or 0 for a cut before it
    cost: float  # of the microbatch that it ends


class _Replica:
    """One replica's way through its pieces, a microbatch at a time."""

    def __init__(self, table: _Table, pieces: range, waste: float, haste: float) -> None:
        self._table = table
        self._bound = table.batching.open_trunks
        self._piece = pieces.start
        self._end = pieces.stop
        self._expected_waste = waste  # the cost that a microbatch is expected to compute again
        self._haste = haste
        self._position = 0  # at which the piece was sliced, if it was
        self._reach: list[int] = []
        self.cuts = [(pieces.start, 0)]
        self.depths: dict[int, int] = {}  # of the pieces that open a microbatch
        self.reaches: list[tuple[int, ...]] = []
        self.costs: list[float] = []
        self.waste = 0.0

    @property
    def is_done(self) -> bool:
        return self._piece == self._end

    def _held(self, trunks: int) -> int:
        """The length of the past that the first so many open trunks hold."""
        return self._reach[trunks - 1] if trunks else 0

    def _share(self, start: int, left: int) -> float:
        """The cost that the next of `left` microbatches aims at. With 0 they are not counted."""
        if left <= 1:
            return math.inf
        remaining = self._table.cost_view[self._end] - self._table.origins(self._piece, start)[1]
        return self._haste * (remaining + self._expected_waste * (left - 1)) / left

    def wanted_trunks(self, left: int) -> int:
        """Return how many of the open trunks the next microbatch is to keep."""
        if self.is_done:
            return 0
        if self._position:
            return len(self._reach)
        trunks = min(len(self._reach), self._bound)
        while trunks and not (self._pays(trunks, left) and self._has_room(trunks)):
            trunks -= 1
        return trunks

    def _has_room(self, trunks: int) -> bool:
        """Whether the levels below so many trunks suffice for the slices of the next piece."""
        size = self._table.slice_limit(self._piece)
        needed = self._table.for_trunks(self._piece, size, False) - self._held(trunks)
        return needed <= size * (self._bound - trunks)

    def _pays(self, trunks: int, left: int) -> bool:
        """Whether the last of these trunks saves more than its level is worth.

        At the bound, the microbatch cannot lend. If later ones would then compute more of it again
        than that trunk lends, it had better take the trunk's place.
        """
        table = self._table
        start = self._held(trunks)
        lent = start - self._held(trunks - 1)
        if lent < table.batching.min_shared or trunks < self._bound:
            return lent >= table.batching.min_shared
        stride = min(table.limit, self._share(start, left) * table.tokens_per_cost)
        if 2 * lent > stride:
            return True
        origin = table.origins(self._piece, start)[0]
        piece = self._piece
        common = math.inf
        again = 0.0
        for ahead in range(1, _LOOKAHEAD + 1):
            stop = bisect_right(table.token_view, origin + ahead * stride, piece, self._end + 1)
            stop = min(max(stop - 1, piece + 1), self._end)
            kept = int(table.kept_path[piece:stop].min())
            start = min(start, kept)
            common = table.shared.item(stop) if ahead == 1 else min(common, kept)
            again += max(0, common - start)
            if common <= start or again > lent:
                break
            piece = stop
        return again <= lent

    def take(self, trunks: int, left: int) -> None:
        """Add a microbatch below so many trunks. It is empty if the next piece has no room yet."""
        del self._reach[trunks:]
        start = self._held(trunks)
        if self.is_done or not (self._position or self._has_room(trunks)):
            self.reaches.append((0,) * trunks)
            self.costs.append(0.0)
            self._reach.append(start)
        else:
            self.reaches.append(tuple(self._reach))
            self._advance(start, self._best_cut(start, self._bound - trunks, left))
        self.cuts.append((self._piece, self._position))

    def _advance(self, start: int, cut: _Cut) -> None:
        table = self._table
        piece = self._piece
        if not self._position:
            self.depths[piece] = start
            shared = table.shared.item(piece)
            self.waste += table.prefix_cost(piece, shared) - table.prefix_cost(piece, start)
        if cut.piece > piece:
            kept = int(table.kept_path[piece : cut.piece].min())
            self._reach = [min(held, kept) for held in self._reach]
        self._reach.append(cut.position or table.shared.item(cut.piece))
        self._piece = cut.piece
        self._position = cut.position
        self.costs.append(cut.cost)

    def _best_cut(self, start: int, levels: int, left: int) -> _Cut:
        """`levels` is the number of further trunks that may open, this microbatch among them."""
        table = self._table
        first = self._piece
        share = self._share(start, left)
        token_origin, cost_origin = table.origins(first, start)
        bounds = first + 1, self._end + 1
        fitting = bisect_right(table.token_view, token_origin + table.limit, *bounds) - 1
        crossing = min(fitting, bisect_right(table.cost_view, cost_origin + share, *bounds) - 1)
        if crossing == self._end:
            return _Cut(0.0, crossing, 0, table.cost_view[crossing] - cost_origin)
        # What the microbatch holds before and after the piece that crosses its share or its limit.
        tokens = [table.token_view[n] - token_origin for n in (crossing, crossing + 1)]
        costs = [table.cost_view[n] - cost_origin for n in (crossing, crossing + 1)]
        if crossing == first:
            tokens[0] = costs[0] = 0
        part = min(1, (table.limit - tokens[0]) / max(1, tokens[1] - tokens[0]))
        ideal = min(share, costs[0] + part * (costs[1] - costs[0]))

        last = max(first + 1, min(fitting, crossing + 1))
        half = bisect_left(table.cost_view, cost_origin + ideal / 2, *bounds)
        earliest = max(first + 1, min(half, crossing))
        kept = np.minimum.accumulate(np.minimum(table.kept_path[first:last], start))
        lent = table.shared[earliest : last + 1] - kept[earliest - first - 1 :]
        sizes = table.cost_sums[earliest : last + 1] - cost_origin
        weight = _LEVEL_DISCOUNT**levels
        penalties = _UNEVENNESS * np.abs(sizes - ideal) + weight * lent
        at = int(penalties.argmin())
        best = _Cut(penalties.item(at), earliest + at, 0, sizes.item(at))
        if not (levels and table.pieces.last_cuts.item(crossing)):
            return best

        begin = start if crossing == first else table.shared.item(crossing)
        if crossing == first:
            position = self._first_slice(start, levels, max(share, costs[1] / (levels + 1)))
        else:
            position = self._last_slice(crossing, tokens[0], share - costs[0], levels)
        if position <= begin:
            return best
        cost = costs[0] + table.prefix_cost(crossing, position) - table.prefix_cost(crossing, begin)
        borrowed = start if crossing == first else kept.item(crossing - first - 1)
        penalty = _UNEVENNESS * abs(cost - ideal) + weight * (position - borrowed)
        inside = _Cut(penalty, crossing, position, cost)
        return inside if fitting == first else min(best, inside)

    def _position_at(self, piece: int, begin: int, used: int, cost: float, limit: int) -> int:
        """Return where the piece has added about `cost`, and the length needs no rounding."""
        table = self._table
        multiple = table.batching.length_multiple
        positions = range(begin + multiple - used % multiple, begin + limit - used + 1, multiple)
        goal = table.prefix_cost(piece, begin) + cost
        beyond = bisect_right(
            positions, goal, key=lambda position: table.prefix_cost(piece, position - multiple // 2)
        )
        return positions[max(0, beyond - 1)] if positions else begin

    def _first_slice(self, start: int, levels: int, cost: float) -> int:
        """Slice the microbatch's only piece, late enough for the remaining levels to hold it."""
        table = self._table
        piece = self._piece
        multiple = table.batching.length_multiple
        limit = table.slice_limit(piece)
        least = (table.for_trunks(piece, limit, True) - start) / levels
        position = max(
            self._position_at(piece, start, 0, cost, table.limit),
            start + min(limit, math.ceil(least / multiple) * multiple),
        )
        return min(position, table.pieces.last_cuts.item(piece))

    def _last_slice(self, piece: int, used: int, cost: float, levels: int) -> int:
        """Slice a piece that follows others, or return 0 if its rest would have too few levels."""
        table = self._table
        begin = table.shared.item(piece)
        position = self._position_at(piece, begin, used, cost, table.limit)
        position = min(position, table.pieces.last_cuts.item(piece))
        size = used + position - begin
        has_room = table.for_trunks(piece, size, True) - position <= size * (levels - 1)
        return position if has_room else 0


class _Attempt(NamedTuple):
    """The microbatches of replicas that have the same parents."""

    replicas: list[_Replica]
    parents: list[int]

    @property
    def cost(self) -> float:
        """A pipeline's time lies between those of its mean and of its dearest microbatch."""
        return max(sum(each.costs) + len(self.parents) * max(each.costs) for each in self.replicas)


def _attempt(replicas: list[_Replica], count: int = 0) -> _Attempt:
    """Fill `count` microbatches evenly, and more if need be. With 0, fill as few as will do."""
    parents: list[int] = []
    trunks: list[int] = []
    while len(parents) < max(count, 1) or not all(each.is_done for each in replicas):
        left = count - len(parents)
        del trunks[max(each.wanted_trunks(left) for each in replicas) :]
        for each in replicas:
            each.take(len(trunks), left)
        parents.append(trunks[-1] if trunks else -1)
        trunks.append(len(parents) - 1)
    return _Attempt(replicas, parents)


def _evened(table: _Table, runs: Sequence[range], packed: _Attempt, count: int) -> _Attempt:
    """Each attempt expects to compute as much again as the one before did."""
    latest = packed
    attempts = []
    for haste in _HASTES:
        cuts = max(1, len(latest.parents) - 1)
        pairs = zip(runs, latest.replicas, strict=True)
        latest = _attempt([_Replica(table, run, r.waste / cuts, haste) for run, r in pairs], count)
        if len(latest.parents) == count:
            attempts.append(latest)
            if all(count * max(r.costs) <= _EVEN_ENOUGH * sum(r.costs) for r in latest.replicas):
                break
    while len(packed.parents) < count:
        packed.parents.append(-1)
        for each in packed.replicas:
            each.take(0, 0)
    return min([*attempts, packed], key=lambda attempt: attempt.cost)


def cut_with_trunks(pieces: Pieces, batching: Batching, replicas: int) -> Cuts:
    """Give each replica a run of whole pieces, and cut that. The result counts in pieces."""
    edges = even_runs(RunSizes(*pieces.costs), replicas, []) if replicas > 1 else [0]
    edges += [len(pieces.shared)] * (replicas + 1 - len(edges))
    runs = [range(*run) for run in pairwise(edges)]
    table = _Table(pieces, batching, edges)
    groups = [runs] if batching.lockstep else [[run] for run in runs]
    packed = [_attempt([_Replica(table, run, 0.0, 1.0) for run in group]) for group in groups]
    count = batching.count_for(max(len(each.parents) for each in packed))
    chosen = [_evened(table, *pair, count) for pair in zip(groups, packed, strict=True)]
    found = [replica for each in chosen for replica in each.replicas]
    depths = table.shared.copy()
    for replica in found:
        depths[list(replica.depths)] = list(replica.depths.values())
    cut_pieces, positions = np.array([replica.cuts for replica in found]).transpose(2, 0, 1)
    into = np.maximum(positions - depths[cut_pieces], 0)
    parents = np.array([each.parents for each in chosen for _ in each.replicas])
    return Cuts(depths[:-1], cut_pieces, into, parents, [replica.reaches for replica in found])
