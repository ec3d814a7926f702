"""The joint search on one mesh: schedule, chunks, microbatch size, cuts and recomputation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.config.batch import MAX_ACTIONS
from trainer.planning.costs.workload import Workload
from trainer.planning.search import lower_bounds
from trainer.planning.search.cutting import FEW_ACTIONS, CutSearch, Effort, starts
from trainer.planning.search.links import with_leads
from trainer.planning.search.options import PLAINEST, Option, row_shapes, schedules, slice_shapes
from trainer.planning.search.trial import Candidate
from trainer.planning.steps.batching import HOLDS_ALL
from trainer.schedule.actions import Lead

NEAR_TIE = 1.005
LEAST_LENDING_GAIN = 1.02
_FIRST_EFFORT = 6_000
_SECOND_EFFORT = 200_000
_TOTAL_EFFORT = 400_000
_WORTH_TRYING = 1.002
_WORTH_MORE_EFFORT = 1.15
_FEW_UNITS = 32  # with more units, an estimate that nothing fits is trusted
# Large options are tried until their actions add up to this.
_ALLOWANCE = 250_000
_ROUGH_ALLOWANCE = 40_000


@dataclass(frozen=True)
class SearchResult:
    winner: Candidate  # the smallest, where nothing fits
    tried: dict[Option, Candidate]
    lower_bounds_s: dict[Option, float]  # of the options that were not tried
    workloads: dict[Option, Workload]


def _options(workloads: Sequence[Workload]) -> list[tuple[Workload, Option]]:
    """List the open options, starting with the one that needs least memory."""
    mesh = workloads[0].mesh
    kinds = schedules(workloads[0].config, workloads[0].model, mesh)
    # Holding all is never the fastest for trees, and takes room for the whole of the largest step.
    alternating = [kind for kind in kinds if kind[0] != HOLDS_ALL] or kinds
    options = [
        (work, Option(name, chunks, count, work.size, Lead(work.open_trunks)))
        for work, count in zip(workloads, map(_microbatches, workloads), strict=True)
        for name, chunks in (alternating if work.batch.tree else kinds)
    ]
    return [
        (work, led)
        for work, option in options
        if option.actions(mesh.pp) <= MAX_ACTIONS
        for led in with_leads(work, option)
    ]


def _microbatches(work: Workload) -> int:
    if work.steps:
        return work.steps.sizes.microbatches
    if work.slices:
        return slice_shapes(work.config, work.model, work.mesh, [len(work.slices)])[work.size]
    return row_shapes(work.config, work.model, work.mesh)[work.size]


def by_lending(workloads: Sequence[Workload]) -> list[list[Workload]]:
    """Return those without trunks and those with them, leaving out a kind that has none."""
    apart = [work for work in workloads if not work.open_trunks]
    lending = [work for work in workloads if work.open_trunks]
    return [group for group in (apart, lending) if group]


def estimate_s(workloads: Sequence[Workload]) -> float:
    return min(lower_bounds.estimate_s(work, option) for work, option in _options(workloads))


def least_budget_bytes(work: Workload) -> float:
    """About the mean budget that some option needs, with room for one layer's backward."""
    layer = work.stashes.choices(1, 1 + work.model.units_per_layer, ("none",))[0]
    stashes = min(lower_bounds.least_budget_bytes(*pair) for pair in _options([work]))
    return stashes + layer.backward_peak


def can_beat(workloads: Sequence[Workload], step_s: float) -> bool:
    return any(_lower_bound_s(*pair, False, step_s) < step_s for pair in _options(workloads))


def fits(work: Workload) -> bool:
    """Whether a first try at any schedule fits, which is quicker to tell than which is best."""
    if work.room_bytes < 0:
        return False
    options = [option for _, option in _options([work]) if not option.lead.links]
    tries_all = len(work.units) <= _FEW_UNITS and options[0].actions(work.mesh.pp) <= FEW_ACTIONS
    return any(_first_try(work, option).fits for option in (options if tries_all else options[:1]))


def _first_try(work: Workload, option: Option) -> CutSearch:
    cuts = CutSearch(work, option)
    if not cuts.fits:
        cuts.balance()
    if not cuts.fits:
        cuts.improve(Effort(_FIRST_EFFORT))
    return cuts


def search(workloads: Sequence[Workload], rough: bool = False) -> SearchResult:
    """The best of the options at each workload's microbatch size, given smallest size first.

    A `rough` search is enough to compare meshes. Trunks and slices round sums differently, so they
    must win clearly. The kind that seems slower is searched second, and only where it could win.
    """
    first, *others = sorted(by_lending(workloads), key=lambda g: estimate_s(g) * handicap(g[0]))
    searches, lower_bounds_s = _search(first, rough, math.inf)
    winner = _choose(searches)
    for second in others:
        to_beat_s = winner.step_s * handicap(first[0]) / handicap(second[0])
        to_beat_s = math.inf if winner.excess_bytes else to_beat_s
        rivals, rivals_bounds_s = _search(second, rough, to_beat_s)
        if rivals and (rival := _choose(rivals)).merit < (winner.excess_bytes, to_beat_s):
            winner = rival
        searches |= rivals
        lower_bounds_s |= rivals_bounds_s
    tried = {option: cuts.best for option, cuts in searches.items()}
    untried = {option: least_s for option, least_s in lower_bounds_s.items() if option not in tried}
    by_option = {option: work for work, option in _options(workloads)}
    return SearchResult(winner, tried, untried, by_option)


def handicap(work: Workload) -> float:
    """The factor on its step wherever it is compared with another workload's."""
    return LEAST_LENDING_GAIN if work.open_trunks else 1.0


def _search(
    workloads: Sequence[Workload], rough: bool, to_beat_s: float
) -> tuple[dict[Option, CutSearch], dict[Option, float]]:
    """Return the searches of the hopeful options, and the lower bounds of all."""
    stages = workloads[0].mesh.pp
    options = _options(workloads)
    searches: dict[Option, CutSearch] = {}
    lower_bounds_s: dict[Option, float] = {}
    best_s = to_beat_s
    allowance = _ROUGH_ALLOWANCE if rough else _ALLOWANCE
    for work, option in sorted(options, key=lambda pair: lower_bounds.estimate_s(*pair)):
        is_cheap = not rough and option.actions(stages) <= FEW_ACTIONS
        if len(work.units) > _FEW_UNITS and lower_bounds.estimate_s(work, option) == math.inf:
            is_cheap = False
        # Each schedule gets one try, for the sake of the runners-up.
        is_new = all(other.schedule != option.schedule for other in lower_bounds_s)
        first = is_new and to_beat_s == math.inf
        lower_bounds_s[option] = _lower_bound_s(work, option, is_cheap, best_s)
        if is_cheap:
            hopeful = lower_bounds_s[option] < best_s * NEAR_TIE or first
        else:
            baseline = first and option.schedule == PLAINEST and not rough
            affordable = baseline or best_s == math.inf or option.actions(stages) <= allowance
            hopeful = lower_bounds_s[option] < best_s and affordable
        if hopeful:
            allowance -= max(FEW_ACTIONS * (1 + 2 * rough), option.actions(stages))
            cuts = searches[option] = CutSearch(work, option)
            if is_cheap:
                cuts.balance()
            cuts.improve(Effort(_FIRST_EFFORT), is_cheap and lower_bounds_s[option] < best_s)
            best_s = min(best_s, cuts.step_s)
    if best_s == math.inf:  # try the option that needs least memory, if only to say how much
        work, option = options[0]
        cuts = searches[option] = _first_try(work, option)
        best_s = cuts.step_s
    if not rough and (best_s < math.inf or len(workloads[0].units) <= _FEW_UNITS):
        effort = _TOTAL_EFFORT if to_beat_s == math.inf else _SECOND_EFFORT
        _look_closer(searches, lower_bounds_s, best_s, effort)
    return searches, lower_bounds_s


def _lower_bound_s(work: Workload, option: Option, is_cheap: bool, best_s: float) -> float:
    """A lower bound on the step. For a large option only the starting cuts are considered."""
    if is_cheap:
        return lower_bounds.lower_bound_s(work, option)
    if (estimate := lower_bounds.estimate_s(work, option)) >= best_s:
        return estimate
    extra_s = option.microbatches * lower_bounds.recompute_s(work, option) / work.mesh.pp
    plain_s = lower_bounds.cut_lower_bounds_s(work, option, np.array(starts(work, option))).min()
    return max(estimate, plain_s + extra_s / 2)


def _look_closer(
    searches: dict[Option, CutSearch],
    lower_bounds_s: dict[Option, float],
    best_s: float,
    left: float,
) -> None:
    for option, cuts in sorted(searches.items(), key=lambda item: item[1].best.merit):
        if best_s * _WORTH_MORE_EFFORT < cuts.step_s < math.inf:
            continue
        if cuts.fits:
            cuts.balance()
        if left > 0 and min(lower_bounds_s[option] * _WORTH_TRYING, cuts.step_s) <= best_s:
            effort = Effort(min(left, _SECOND_EFFORT))
            left -= effort.left
            cuts.improve(effort, fit_orders=True)
            left += effort.left
        best_s = min(best_s, cuts.step_s)


def _choose(searches: dict[Option, CutSearch]) -> Candidate:
    """Choose the fastest. Among near ties, prefer the simplest schedule, and then less memory."""
    found = [(cuts, candidate) for cuts in searches.values() for candidate in cuts.found]
    best = min((candidate for _, candidate in found), key=lambda candidate: candidate.merit)
    if best.excess_bytes:
        return best
    limit_s = best.step_s * NEAR_TIE
    for option, cuts in searches.items():
        if option.schedule == PLAINEST and (plain := cuts.uniform) and not plain.excess_bytes:
            limit_s = min(limit_s, max(plain.step_s, best.step_s))

    def simplicity(pair: tuple[CutSearch, Candidate]) -> tuple[object, ...]:
        cuts, candidate = pair
        return (
            cuts.option.complexity(cuts.work.mesh.pp),
            candidate.recomputes,
            not cuts.is_min_max(candidate),
            candidate.peak_bytes,
        )

    ties = [(cuts, c) for cuts, c in found if not c.excess_bytes and c.step_s <= limit_s]
    return min(ties, key=simplicity)[1]
