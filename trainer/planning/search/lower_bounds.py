"""Lower bounds on a step, which need no schedule to be built or simulated."""

import math
from functools import cache
from statistics import fmean, harmonic_mean

import numpy as np

from trainer.planning.costs.workload import Workload
from trainer.planning.search.links import leads_by_stage, occupied_s, span_over_links_s
from trainer.planning.search.options import Option
from trainer.planning.steps.sample import with_batch_settled
from trainer.schedule.actions import NO_LEAD

_MODEL_STAGES = 8
_MODEL_MICROBATCHES = 32
_CHANGE = {"F": (1, 0), "B": (-1, 0), "I": (-1, 1), "W": (0, -1)}


def lower_bound_s(work: Workload, option: Option) -> float:
    """A bound for any cuts. The best uneven ones save about half of the ramps and the reduction."""
    return _step_s(work, option, 0.5, 0.0)


def estimate_s(work: Workload, option: Option) -> float:
    """The step with perfectly even cuts and the recomputation they need; inf if nothing fits."""
    if option not in work.estimates_s:
        work.estimates_s[option] = _step_s(work, option, 1.0, recompute_s(work, option))
    return work.estimates_s[option]


def _step_s(work: Workload, option: Option, share: float, extra_s: float) -> float:
    if extra_s == math.inf:
        return math.inf
    stages = work.mesh.pp
    units = len(work.units)
    split = option.shape(work.mesh.pp).split
    forward, input_grad, weight_grad = work.times(np.array([0, units]), split)[0]
    backward = input_grad + weight_grad + extra_s
    busy_s = option.microbatches * (forward + backward) / sum(1 / slow for slow in work.slowness)
    ramp_s = forward + (0 if split else input_grad + weight_grad)
    ramp_s *= (stages - 1) / stages / option.chunks
    held = work.state.whole.over(stages)
    span_s = max(
        busy_s + share * ramp_s, forward + input_grad, option.microbatches * work.heaviest_s
    )
    if share < 1:
        span_s = max(span_s, occupied_s(work, option))
    else:
        passage_s = forward + backward - weight_grad * split
        span_s = span_over_links_s(work, option, span_s, passage_s)
    span_s += work.round_trips_s(option.shape(stages).placement)
    closing_s = (weight_grad if split else backward / option.chunks) / stages
    return span_s + share * work.reduce_s(held, closing_s) + work.optimizer_s(held)


def arithmetic_s(work: Workload) -> float:
    """What no trunks or slices can save: the step with no bubble, and with nothing done twice."""
    work_s = work.times(np.array([0, len(work.units)]), False).sum()
    if steps := work.steps:
        sizes = steps.sizes
        needed = sizes.distinct_tokens if steps.batching.share_prefixes else sizes.document_tokens
        count = sizes.microbatches * needed / max(1, sizes.computed_tokens)
    else:
        config = with_batch_settled(work.config, work.model, work.mesh.dp)
        count = (config.train.global_batch_size or 1) / work.mesh.dp / work.size
    busy_s = count * max(work_s / sum(1 / slow for slow in work.slowness), work.heaviest_s)
    return busy_s + work.optimizer_s(work.state.whole.over(work.mesh.pp))


def recompute_s(work: Workload, option: Option) -> float:
    """What the budget adds per microbatch, if layers could be recomputed or moved in fractions."""
    model = work.model
    if work.room_bytes <= 0:
        return math.inf
    if not model.backend.has_uniform_layers:
        return 0.0
    times = np.array([stash.extra_s for stash in work.stashes.all_layers(work.modes)])
    extra_s = []
    shares = []
    spare = work.mesh.pp * (np.array(work.budgets) - fmean(work.budgets))
    stages = _needs(work, option)
    for needs, own in zip(stages, np.array_split(spare, len(stages)), strict=True):
        room = max(1.0, work.room_bytes + float(own.mean()))
        shares.append(room / max(needs.min(), 1))
        if needs[0] <= room or shares[-1] < 1:
            extra_s.append(times[0 if needs[0] <= room else needs.argmin()])
        else:  # a mix of a choice that is too large and one that fits
            large, small = np.ix_(needs > room, needs <= room)
            mix = (needs[large] - room) / (needs[large] - needs[small])
            extra_s.append((mix * times[small] + (1 - mix) * times[large]).min())
    if fmean(shares) < 1:
        return math.inf
    # The layers that a stage has no room for make the others slower.
    total_s = work.times(np.array([0, len(model.units)]), False).sum() + fmean(extra_s)
    return fmean(extra_s) + total_s * (1 / fmean(min(1, share) for share in shares) - 1)


def least_budget_bytes(work: Workload, option: Option) -> float:
    """About the smallest mean budget under which the option fits, with the best cuts for memory."""
    total = sum(work.budgets) - work.room_bytes
    if work.model.backend.has_uniform_layers:
        total += harmonic_mean([max(float(needs.min()), 1) for needs in _needs(work, option)])
    return total / work.mesh.pp


def _needs(work: Workload, option: Option) -> list[np.ndarray]:
    """For each stage and each way to recompute, the bytes it would stash if it held all layers."""
    sizes = np.array([(s.kept, s.pending) for s in work.stashes.all_layers(work.modes)])
    if work.slices:  # the table has the longest
        sizes *= fmean(work.slices.lengths) / work.slices.lengths[0]
    stages = _held(option._replace(micro_batch_size=1, lead=NO_LEAD), work.mesh.pp)
    if trunks := option.lead.trunks:
        stages = [np.minimum(held + (trunks, 0), option.microbatches) for held in stages]
    if option.lead.links:
        leads = np.array_split(leads_by_stage(option, work.mesh.pp), len(stages))
        stages = [
            np.minimum(held + (own.mean(), 0), option.microbatches)
            for held, own in zip(stages, leads, strict=True)
        ]
    return [(held @ sizes.T).max(axis=0) for held in stages]


@cache
def _held(option: Option, stages: int) -> list[np.ndarray]:
    """For each stage, the pairs of stashed microbatches and pending Ws that it passes through.
    They are counted on a small pipeline, which is quick to build, and scaled up."""
    small_pp = min(stages, _MODEL_STAGES)
    count = max(1, min(option.microbatches * small_pp // stages, _MODEL_MICROBATCHES))
    rows = [
        np.unique(np.cumsum([_CHANGE[action.kind] for action in order], axis=0), axis=0)
        for order in option._replace(microbatches=count).build(small_pp).actions
    ]
    holds_all = rows[-1][:, 0].max() == count * option.chunks
    scale = option.microbatches / count if holds_all else stages / small_pp
    # A stage of the model stands for several, the mean of which holds half a microbatch less.
    return [np.maximum(0, own / option.chunks - (0.5 * (scale > 1), 0)) * scale for own in rows]


def cut_lower_bounds_s(work: Workload, option: Option, rows: np.ndarray) -> np.ndarray:
    """For each row of bounds: a stage waits for its first input, does all its work, and under
    an undivided backward the stages before it must then pass its last gradient on."""
    placement, split = option.shape(work.mesh.pp)
    times = work.times(rows, split) * np.array(work.slowness)[list(placement), None]
    totals = times.sum(axis=2)
    ramps = times[..., 0] if split else totals
    firsts = [placement.index(stage) for stage in range(work.mesh.pp)]
    waits = (ramps.cumsum(axis=1) - ramps)[:, firsts]
    busy = option.microbatches * totals @ np.eye(work.mesh.pp)[list(placement)]
    return (waits + busy).max(axis=1) + work.optimizer_s(work.state.whole.over(work.mesh.pp))
