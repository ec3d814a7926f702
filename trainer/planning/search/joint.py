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
from trainer.planning.search.options import PLAINEST, Option, row_shapes, schedules
from trainer.planning.search.trial import Candidate
from trainer.planning.steps.batching import HOLDS_ALL

NEAR_TIE = 1.005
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
    config = workloads[0].config
    model = workloads[0].model
    mesh = workloads[0].mesh
    kinds = schedules(config, model, mesh)
    if not workloads[0].steps:
        counts = row_shapes(config, model, mesh)
    else:
        counts = {work.size: work.steps.sizes.microbatches for work in workloads if work.steps}
        # It is never the fastest, and would have to hold the whole of the largest step.
        kinds = [kind for kind in kinds if kind[0] != HOLDS_ALL] or kinds
    options = [
        (work, Option(name, chunks, counts[work.size], work.size))
        for work in workloads
        for name, chunks in kinds
    ]
    return [
        (work, led)
        for work, option in options
        if option.actions(mesh.pp) <= MAX_ACTIONS
        for led in with_leads(work, option)
    ]


def estimate_s(workloads: Sequence[Workload]) -> float:
    return min(lower_bounds.estimate_s(work, option) for work, option in _options(workloads))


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
    A `rough` search is enough to compare meshes."""
    stages = workloads[0].mesh.pp
    options = _options(workloads)
    searches: dict[Option, CutSearch] = {}
    lower_bounds_s: dict[Option, float] = {}
    best_s = math.inf
    allowance = _ROUGH_ALLOWANCE if rough else _ALLOWANCE
    for work, option in sorted(options, key=lambda pair: lower_bounds.estimate_s(*pair)):
        is_cheap = not rough and option.actions(stages) <= FEW_ACTIONS
        if len(work.units) > _FEW_UNITS and lower_bounds.estimate_s(work, option) == math.inf:
            is_cheap = False
        first = all(other.schedule != option.schedule for other in lower_bounds_s)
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
        _look_closer(searches, lower_bounds_s, best_s)
    tried = {option: cuts.best for option, cuts in searches.items()}
    untried = {option: least_s for option, least_s in lower_bounds_s.items() if option not in tried}
    return SearchResult(
        _choose(searches), tried, untried, {option: work for work, option in options}
    )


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
    searches: dict[Option, CutSearch], lower_bounds_s: dict[Option, float], best_s: float
) -> None:
    left: float = _TOTAL_EFFORT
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
