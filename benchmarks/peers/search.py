"""A peer's best setup: the simulator picks a shortlist, and measured steps decide."""

import gc
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

import deepspeed
import torch

from benchmarks.peers.estimates import Estimate, Estimator, Measured, measure_units
from benchmarks.peers.job import Contender, Job, Setup
from benchmarks.peers.kit import Kit
from benchmarks.peers.meters import first_step, say, timed_step
from benchmarks.peers.with_deepspeed import WithDeepSpeed, default_bounds
from benchmarks.peers.with_torch import WithTorch
from benchmarks.turns import in_turn
from trainer.config.cache import cache_dir
from trainer.nn.batch import seed_of

SEARCHED = {
    "deepspeed_default": WithDeepSpeed,
    "deepspeed_best": WithDeepSpeed,
    "torch_best": WithTorch,
}
_RUNNER_UP = 1.05  # of the simulated best of its family
_STASH_COST = 0.03  # of the step, with every microbatch stashed
_HEAT = 4  # setups in memory at once
_STAY_WITHIN = (1.10, 1.04, 1.0)  # of the fastest, after each round
RACE_STEPS = 1 + len(_STAY_WITHIN)
_FITTING_TRIES = 4

Entry = tuple[Estimator, Estimate]
AnySetup = TypeVar("AnySetup")


def remembered(job: Job, key: tuple[object, ...], again: bool, find: Callable[[], Any]) -> Any:
    """The result of a search, as JSON gives it back. It is kept for this model on these ranks."""
    config, world, model = job.config, job.world, job.model
    digest = seed_of(
        (key, list(model.blocks), len(model.units), len(model.params), job.plan.layout.mesh),
        (config.train.precision, config.hardware, torch.get_num_threads(), torch.__version__),
    )
    path = cache_dir() / "bench" / f"{digest:014x}.json"
    if stored := world.broadcast(path.read_text() if path.exists() and not again else None):
        return json.loads(stored)
    found = find()
    if found and world.rank == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(json.dumps(found))


def fastest(
    job: Job, heat: dict[AnySetup, Contender], describe: Callable[[AnySetup], str]
) -> dict[AnySetup, Contender]:
    """Contenders that have taken step 1 go on in turns, and drop out until one is left."""
    times: dict[AnySetup, list[float]] = {setup: [] for setup in heat}
    for number, margin in enumerate(_STAY_WITHIN, 2):
        if len(heat) > 1:
            for setup in in_turn(heat, number):
                times[setup].append(timed_step(job.world, heat[setup], number)[0])
            most_s = margin * min(median(times[setup]) for setup in heat)
            heat = {setup: heat[setup] for setup in heat if median(times[setup]) <= most_s}
    for setup, seconds in times.items():
        say(job.world, f"  {describe(setup)}  {' '.join(f'{each:.3f}' for each in seconds)}")
    return heat


class Search:
    def __init__(self, job: Job, our_layers: bool, again: bool) -> None:
        self.job, self.our_layers, self.again = job, our_layers, again

    def build(self, peer: str, setup: Setup) -> Contender:
        stock = {"tuned": False} if peer == "deepspeed_default" else {}
        return SEARCHED[peer](self.job, setup, self.our_layers, **stock)

    def best(self, peer: str) -> Setup | None:
        """None where nothing fits the memory budget."""
        job = self.job
        key = (
            (peer, self.our_layers, deepspeed.__version__, job.config.memory.budget_gib),
            (job.config.data.seq_len, job.config.data.document_mask),
            (job.microbatches, self._microbatch_size),
        )
        if not (found := remembered(job, key, self.again, partial(self._race, peer))):
            return None
        schedule, bounds, recomputed = found
        return Setup(schedule, tuple(bounds), tuple(recomputed))

    @cached_property
    def _microbatch_size(self) -> int:
        """Its tokens, to a half of a power of two."""
        return round(2 * math.log2(Kit(self.job, self.our_layers).batch.tokens.numel()))

    @cached_property
    def _units(self) -> list[Measured]:
        return measure_units(self.job, self.our_layers)

    def _shortlist(self, peer: str) -> list[Entry]:
        """The simulator knows neither blocking transfers nor the price of a split backward, so it
        only ranks within a family: one chunk per stage, several, and several with a split."""
        job, layout = self.job, self.job.plan.layout
        schedules = SEARCHED[peer].schedules(job)
        estimators = [Estimator(job, self._units, each, self.our_layers) for each in schedules]
        if peer == "deepspeed_default":
            bounds = default_bounds(job.model, layout.mesh.pp)
            return [(estimators[0], estimators[0].estimate(bounds))]
        if layout.slow_links:
            return _over_slow_links(estimators)
        families: dict[tuple[bool, bool], list[Entry]] = defaultdict(list)
        for each in estimators:
            fitting = [(each, found) for found in each.explore() if not found.excess_bytes]
            families[each.schedule.chunks > 1, each.splits] += fitting
        shortlist = []
        for family in filter(None, families.values()):
            best, *rest = sorted(family, key=_promise)
            close = [entry for entry in rest if _promise(entry) < _promise(best) * _RUNNER_UP]
            shortlist += [best, *[e for e in close if _balance(e) != _balance(best)][:1]]
            if best[0].splits:
                shortlist += [e for e in close if e[0] is not best[0] and e not in shortlist][:1]
        return shortlist

    def _race(self, peer: str) -> Setup | None:
        job, waiting = self.job, self._shortlist(peer)
        if len(waiting) == 1 and not job.config.memory.budget_gib:
            return waiting[0][1].setup
        heat: dict[Setup, Contender] = {}
        while waiting:
            while waiting and len(heat) < _HEAT:
                heat |= self._warmed_up(peer, *waiting.pop(0))
            heat = fastest(job, heat, lambda setup: f"{peer}: {setup.describe(job.model)}")
            gc.collect()
        return next(iter(heat), None)

    def _warmed_up(
        self, peer: str, estimator: Estimator, guess: Estimate
    ) -> dict[Setup, Contender]:
        """Under a budget, measured peaks correct the recomputation, both up and down."""
        if not (budget_gib := self.job.config.memory.budget_gib):
            contender = self.build(peer, guess.setup)
            contender.step(1)
            return {guess.setup: contender}
        fitting: dict[Setup, Contender] = {}
        tried: set[Setup] = set()
        while guess.setup not in tried and len(tried) < _FITTING_TRIES:
            tried.add(guess.setup)
            contender, peaks = first_step(self.job, partial(self.build, peer, guess.setup))
            if max(peaks) <= budget_gib * 2**30:
                fitting[guess.setup] = contender
            unexplained = [a - b for a, b in zip(peaks, guess.peak_bytes, strict=True)]
            guess = estimator.estimate(guess.setup.bounds, unexplained)
        if not fitting:
            say(self.job.world, f"  {peer}: {guess.setup.describe(self.job.model)} does not fit")
        return dict(sorted(fitting.items(), key=lambda pair: len(pair[0].recomputed))[:1])


def _over_slow_links(estimators: list[Estimator]) -> list[Entry]:
    """Each schedule with one chunk a stage, and the best with several, which cross links often."""
    best = []
    for each in estimators:
        if fitting := [(each, found) for found in each.explore() if not found.excess_bytes]:
            best.append(min(fitting, key=_promise))
    several = sorted((entry for entry in best if entry[0].schedule.chunks > 1), key=_promise)
    return [entry for entry in best if entry[0].schedule.chunks == 1] + several[:1]


def _promise(entry: Entry) -> float:
    """The simulator does not know that a large stash, as under GPipe, falls out of the caches."""
    return entry[1].step_s * (1 + _STASH_COST * entry[0].stashed_share)


def _balance(entry: Entry) -> Counter[int]:
    """How many units each stage holds."""
    placement, chunks = entry[0].schedule.placement, pairwise(entry[1].setup.bounds)
    return Counter(s for s, chunk in zip(placement, chunks, strict=True) for _ in range(*chunk))
