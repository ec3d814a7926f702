"""The search for cuts, and for an order that suits them, under one option."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from trainer.planning.costs.workload import Workload
from trainer.planning.search import partition
from trainer.planning.search.lower_bounds import cut_lower_bounds_s
from trainer.planning.search.options import Option, fixed_bounds
from trainer.planning.search.partition import Bounds
from trainer.planning.search.trial import Candidate, StageLoad, Trial
from trainer.schedule import registry
from trainer.schedule.actions import SENDS_IN_FLIGHT
from trainer.schedule.fitting import fit
from trainer.schedule.links import slow_links

# Up to this many actions, an option is cheap enough to try in full even if it looks poor.
FEW_ACTIONS = 2_000
_ROUNDING = 1 + 1e-9
_WORTHWHILE = 1.001
_TOO_LARGE = 1e6  # more than any stage's seconds, and less than its bytes
_MOST_FITTED_ACTIONS = 10_000
# The effort of judging one set of cuts, and of fitting one order, in nominal microseconds.
_CUT_EFFORT = 30
_CUT_EFFORT_PER_CHUNK = 12
_CUT_EFFORT_PER_ACTION = 0.15
_QUEUES_EFFORT = 5  # times that, where transfers queue for slow links
_FIT_EFFORT = 300
_FIT_EFFORT_PER_ACTION = 40
_MIXING_EFFORT = 2  # for each choice of recomputation that is weighed against the budget


@dataclass
class Effort:
    """An allowance in nominal microseconds. It is counted, not timed, so plans are repeatable."""

    left: float

    def spend(self, amount: float) -> bool:
        if amount > self.left:
            return False
        self.left -= amount
        return True


def starts(work: Workload, option: Option) -> list[Bounds]:
    """The cuts that the config gives, or else some good ones to start from."""
    placement = option.shape(work.mesh.pp).placement
    if given := fixed_bounds(work.config, work.model, placement):
        return [given]
    return [work.balanced(placement), partition.uniform(work.model, placement)]


class CutSearch:
    """The search under one option. `found` holds the fastest cuts so far, and with one chunk per
    stage also the min-max cuts, whose slowest stage is as fast as it can be."""

    def __init__(self, work: Workload, option: Option) -> None:
        self.work = work
        self.option = option
        self.trial = Trial(work, option.build(work.mesh.pp))
        self._open = not fixed_bounds(work.config, work.model, self.trial.schedule.placement)
        self._seen = {b: self._confirm(self.trial.candidate(b)) for b in starts(work, option)}
        self._fitted: dict[Bounds, Candidate] = {}
        self._slowest_s = math.inf
        self._min_max: Candidate | None = None

    @property
    def fits(self) -> bool:
        return any(not candidate.excess_bytes for candidate in self._seen.values())

    @property
    def found(self) -> list[Candidate]:
        tried = [self._fitted.get(bounds, seen) for bounds, seen in self._seen.items()]
        if self._min_max is None or self._min_max.excess_bytes:
            return [_best(tried)]
        even = self._fitted.get(self._min_max.bounds, self._min_max)
        # A fitted order may recompute more, and so leave none whose slowest stage is the fastest.
        found = [even, _best([c for c in tried if self.is_min_max(c)] or [even])]
        return [*found, _best(tried)] if self._free else found

    @property
    def best(self) -> Candidate:
        return _best(self.found)

    @property
    def step_s(self) -> float:
        """The best step time, which is infinite while nothing fits."""
        return _step_s(self.best)

    @property
    def uniform(self) -> Candidate | None:
        return self._seen.get(partition.uniform(self.work.model, self.trial.schedule.placement))

    def is_min_max(self, candidate: Candidate) -> bool:
        return candidate.slowest_s <= self._slowest_s

    @property
    def _free(self) -> bool:
        """Whether the cuts may leave one stage slower than it need be, to shorten the step."""
        return self._min_max is None or self.work.config.schedule.kind == "auto"

    def _confirm(self, candidate: Candidate) -> Candidate:
        """Count a small layout's transfer buffers, if they could decide what fits."""
        most = (self.option.microbatches + SENDS_IN_FLIGHT) * 2 * self.option.chunks
        close = 0 <= min(candidate.rooms_bytes) < most * self.work.buffer_bytes
        return candidate.with_buffers() if close and self.trial.size <= FEW_ACTIONS else candidate

    def balance(self) -> None:
        """For one chunk per stage, find the exact min-max cuts."""
        if self._open and self.option.chunks == 1 and self._min_max is None:
            self._min_max = even = self._confirm(self._find_min_max())
            self._seen[even.bounds] = even
            if not even.excess_bytes:
                self._slowest_s = even.slowest_s * _ROUNDING

    def _find_min_max(self) -> Candidate:
        """Make the slowest stage as fast as possible, and then the fullest one as small."""
        trial = self.trial
        budgets = self.work.budgets
        split = self.trial.schedule.split
        largest = max(budgets)

        def level(stage: int, load: StageLoad) -> float:
            """The stage's peak, with the bytes by which its budget is below the largest."""
            return load.peak_bytes + (largest - budgets[stage])

        def time(stage: int, start: int, stop: int) -> float:
            load = trial.load(stage, (start, stop))
            fits = load.peak_bytes <= budgets[stage]
            return load.work_s if fits else _TOO_LARGE + level(stage, load)

        start = min(self._seen.values(), key=lambda c: (c.excess_bytes, c.slowest_s))
        cap = _TOO_LARGE + largest + start.excess_bytes if start.excess_bytes else start.slowest_s
        earliest = self.work.earliest_bounds(cap, split)
        fastest = trial.candidate(partition.min_max(start.bounds, time, earliest))
        if fastest.excess_bytes:
            return fastest

        def size(stage: int, start: int, stop: int) -> float:
            if time(stage, start, stop) > fastest.slowest_s * _ROUNDING:
                return math.inf
            return level(stage, trial.load(stage, (start, stop)))

        earliest = self.work.earliest_bounds(fastest.slowest_s, split)
        return trial.candidate(partition.min_max(fastest.bounds, size, earliest))

    def improve(self, effort: Effort, fit_orders: bool = False) -> None:
        fitted = fit_orders and registry.KINDS[self.option.schedule].fitted
        fitted = fitted and self.trial.size <= _MOST_FITTED_ACTIONS
        if self._open:
            share = Effort(effort.left / (4 if fitted else 1))
            effort.left -= share.left
            if self._min_max:
                self._move_cuts(share, self._slowest_s)
            if self._free:
                self._move_cuts(share, math.inf)
            effort.left += share.left
        if fitted and self.fits:
            self._fit_orders(effort)

    def _nearby(self, bounds: Bounds, below_s: float) -> Iterator[tuple[Bounds, float]]:
        """Other cuts with their lower bounds, the most promising first."""
        rows = partition.every(bounds[-1], len(bounds) - 1)
        rows = partition.neighbours(bounds) if rows is None else rows
        lower_bounds = cut_lower_bounds_s(self.work, self.option, rows)
        for n in np.argsort(lower_bounds, kind="stable")[: (lower_bounds < below_s).sum()]:
            yield tuple(rows[n].tolist()), lower_bounds[n]

    def _move_cuts(self, effort: Effort, slowest_s: float) -> None:
        chunks = len(self.trial.slots)
        actions = self.trial.size * (_QUEUES_EFFORT if slow_links(self.trial.transfer_s) else 1)
        cost = _CUT_EFFORT + _CUT_EFFORT_PER_CHUNK * chunks + _CUT_EFFORT_PER_ACTION * actions
        listed = partition.every(len(self.work.units), chunks) is not None
        start = None
        best = _best([c for c in self._seen.values() if c.slowest_s <= slowest_s])
        while best is not start and effort.spend(10 * cost):
            start = best
            for bounds, least_s in self._nearby(start.bounds, _step_s(start)):
                if least_s >= _step_s(best) or not effort.spend(cost * (bounds not in self._seen)):
                    break
                mixed = self.work.mixed
                if bounds not in self._seen:
                    self._seen[bounds] = self.trial.candidate(bounds)
                candidate = self._seen[bounds]
                if candidate.slowest_s <= slowest_s and _is_better(candidate, best):
                    candidate = self._seen[bounds] = self._confirm(candidate)
                effort.left -= _MIXING_EFFORT * (self.work.mixed - mixed)
                if candidate.slowest_s <= slowest_s and _is_better(candidate, best):
                    best = candidate
                    if not listed:
                        break
            if listed:
                return

    def _fit_orders(self, effort: Effort) -> None:
        """A fitted order comes closer to the lower bound, so cuts that lost before may win."""
        for candidate in self.found:
            self._fit(candidate.bounds)
        best = self.best
        pool = [
            candidate
            for bounds, seen in self._seen.items()
            for candidate in [self.trial.candidate(bounds) if seen.trial.programs else seen]
            if not candidate.excess_bytes and (self._free or self.is_min_max(candidate))
        ]
        rows = np.array([candidate.bounds for candidate in pool or [best]])
        pairs = zip(cut_lower_bounds_s(self.work, self.option, rows), pool, strict=False)
        for lower_bound, candidate in sorted(pairs, key=lambda pair: 3 * pair[0] + pair[1].step_s):
            least_s = max(lower_bound, candidate.slowest_s * self.option.microbatches)
            if least_s * _WORTHWHILE < best.step_s and candidate.bounds not in self._fitted:
                if not effort.spend(_FIT_EFFORT + _FIT_EFFORT_PER_ACTION * self.trial.size):
                    return
                best = _best([best, self._fit(candidate.bounds)])

    def _fit(self, bounds: Bounds) -> Candidate:
        if bounds not in self._fitted:
            plain = self._seen[bounds]
            costs = self.trial.candidate(bounds).costs
            schedule = fit(self.trial.schedule, costs, self.trial.transfer_s)
            self._fitted[bounds] = plain
            if schedule != self.trial.schedule:
                fitted = Trial(self.work, schedule, fitted=True).candidate(bounds)
                if _is_better(fitted, plain):
                    self._fitted[bounds] = _best([plain, self._confirm(fitted)])
        return self._fitted[bounds]


def _step_s(candidate: Candidate) -> float:
    return math.inf if candidate.excess_bytes else candidate.step_s


def _is_better(one: Candidate, other: Candidate) -> bool:
    if one.excess_bytes or other.excess_bytes:
        return one.excess_bytes < other.excess_bytes
    if one.slowest_s * one.trial.schedule.microbatches > other.step_s:
        return False
    return one.step_s * _ROUNDING < other.step_s


def _best(candidates: list[Candidate]) -> Candidate:
    return reduce(lambda best, other: other if _is_better(other, best) else best, candidates)
