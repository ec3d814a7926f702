import math
import random
import tracemalloc
from itertools import combinations, product

import numpy as np
import pytest

from tests.planning.plans import changed, planned, settled
from trainer.config.mesh import Mesh
from trainer.planning import planner
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.memory.activations import StashCost
from trainer.planning.search.cutting import CutSearch, Effort
from trainer.planning.search.lower_bounds import cut_lower_bounds_s, lower_bound_s
from trainer.planning.search.options import Option
from trainer.planning.search.trial import Trial
from trainer.schedule import registry

SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("zb_h1", 1), ("zb_v", 2), ("v_half", 2)]
SCHEDULES += [("interleaved", chunks) for chunks in (2, 3, 4)]
HEAVY_HEAD = "model.layers=12 model.hidden=256 model.mlp=704 model.vocab=16384 data.seq_len=256"


def random_profiles(model, rng, sizes):
    scales = {"embedding": 0.1, "attention": 1, "mlp": 1, "head": rng.choice([0.5, 2, 6])}
    times = {kind: [rng.uniform(3e-3, 9e-3) * x for _ in "FIW"] for kind, x in scales.items()}
    times["head"] = [sum(times["head"]), 0, 0]
    return {
        size: Profile(
            {
                unit.cost_key: UnitCost(*(time * size**0.85 for time in (f, i, w, f / 8)))
                for unit in model.units
                for f, i, w in [times[unit.kind]]
            },
            1e-9,
        )
        for size in sizes
    }


def every_candidate(work, microbatches):
    stages, units = work.mesh.pp, len(work.units)
    for name, chunks in SCHEDULES:
        option = Option(name, chunks, microbatches, work.batch.sequences)
        plain = Trial(work, option.build(stages))
        for inner in combinations(range(1, units), stages * chunks - 1):
            yield option, plain.candidate((0, *inner, units))


def exhaustive_s(config, model, profiles):
    best_s = math.inf
    for size, profile in profiles.items():
        work = Workload(config, model, Mesh.of(config.mesh), size, profile)
        for option, plain in every_candidate(work, config.train.global_batch_size // size):
            if plain.excess_bytes or plain.slowest_s * option.microbatches > best_s:
                continue
            order = registry.build(
                option.schedule,
                work.mesh.pp,
                option.microbatches,
                option.chunks,
                plain.costs,
                plain.trial.transfer_s,
            )
            for schedule in {order, plain.trial.schedule}:
                if (found := Trial(work, schedule).candidate(plain.bounds)).step_s < best_s:
                    found = found.with_buffers()
                    best_s = best_s if found.excess_bytes else min(best_s, found.step_s)
    return best_s


def small_case(seed):
    rng = random.Random(seed)
    batch = rng.choice([4, 6, 8])
    config, model = settled(
        model={"layers": rng.choice([3, 4])},
        mesh={"pp": rng.choice([2, 2, 3])},
        train={"global_batch_size": batch},
    )
    profiles = random_profiles(model, rng, [size for size in (1, 2, 3, 4) if batch % size == 0])
    if seed % 2:  # a budget between the least that fits and what the fastest plan takes
        least = changed(config, memory={"kind": "recompute"}, schedule={"kind": "1f1b"})
        low, high = (
            max(stage.memory_gib for stage in planner.make_plan(c, model, p).stages)
            for c, p in ((least, {1: profiles[1]}), (config, profiles))
        )
        config = changed(config, memory={"budget_gib": low + rng.random() ** 2 * abs(high - low)})
    return config, model, profiles


@pytest.mark.parametrize("seed", range(10))
def test_the_search_is_within_a_hundredth_of_exhaustive_search(seed):
    config, model, profiles = small_case(seed)
    plan = planner.make_plan(config, model, profiles)
    assert plan.fits
    assert plan.predicted.step_s <= 1.01 * exhaustive_s(config, model, profiles)


@pytest.mark.parametrize("seed", range(0, 16, 2))
def test_never_worse_than_uniform_1f1b(seed):
    config, model, profiles = small_case(seed)
    plain = changed(config, schedule={"kind": "1f1b"}, partition={"kind": "uniform"})
    steps_s = [planner.make_plan(c, model, profiles).predicted.step_s for c in (config, plain)]
    assert steps_s[0] <= steps_s[1]


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zb_h1"])
def test_recomputation_is_the_cheapest_that_fits(name):
    config, model = settled(model={"layers": 3}, memory={"kind": "auto"})
    mesh, span = Mesh.of(config.mesh), (0, 6)
    profile = random_profiles(model, random.Random(name), [1])[1]
    schedule = registry.build(name, 2, 4)
    work = Workload(config, model, mesh, 1, profile)
    live_activations = Trial(work, schedule).live[0]
    state = sum(work.state.device_bytes(work.state.held([span])))
    mixes = []
    for modes in product(work.modes, repeat=5):
        stash, modes = StashCost(), ("none", *modes)
        for segment in model.segments(range(*span), modes):
            stash = stash.then(work.stashes.segment(segment, modes[segment.start]))
        mixes.append((stash.extra_s, state + live_activations.peak([stash])))
    sizes = [size for _, size in mixes]
    for budget in np.linspace(min(sizes), max(sizes), 12):
        work.budgets = (budget, budget)
        load = Trial(work, schedule).load(0, span)
        cheapest_s = min(extra_s for extra_s, size in mixes if size <= budget)
        assert load.peak_bytes <= budget
        assert load.stashes[0].extra_s == pytest.approx(cheapest_s)


def test_weighing_recomputation_uses_up_effort():
    config, model = settled("model=llama3_70b hardware=h100 mesh.pp=3 mesh.tp=8")
    work = Workload(config, model, Mesh.of(config.mesh), 1)
    cutting = CutSearch(work, Option("interleaved", 3, 16, 1))
    before = work.mixed
    cutting.improve(Effort(20_000))
    assert 0 < work.mixed - before < 12_000


def test_lower_bounds_are_below_the_simulated_step():
    config, model = settled(model={"layers": 3})
    work = Workload(config, model, Mesh(2), 1, random_profiles(model, random.Random(0), [1])[1])
    for option, candidate in every_candidate(work, 6):
        lower_bound = cut_lower_bounds_s(work, option, np.array([candidate.bounds]))[0]
        assert max(lower_bound, lower_bound_s(work, option)) <= candidate.step_s


def test_early_stages_recompute_while_late_ones_do_not():
    overrides = "experiment=pp4_32layers partition=uniform"
    free, full = planned(overrides), planned(overrides, memory={"kind": "recompute"})
    budget = (free.stages[1].memory_gib + free.stages[2].memory_gib) / 2
    plan = planned(overrides, memory={"budget_gib": budget})
    assert plan.fits
    assert [stage.recompute_s > 0 for stage in plan.stages] == [True, True, False, False]
    assert free.predicted.step_s < plan.predicted.step_s < full.predicted.step_s


def test_a_heavy_head_gets_a_nearly_full_v():
    plan = planned(f"{HEAVY_HEAD} schedule.microbatches=8")
    even = planned(f"{HEAVY_HEAD} schedule.microbatches=8 schedule=zb_v partition=uniform")
    assert plan.layout.schedule.name in ("zb_v", "v_half")
    assert plan.predicted.idle_fraction < 0.05 < 0.15 < even.predicted.idle_fraction


def test_a_near_tie_goes_to_the_simpler_schedule():
    plan = planned("model=emulated schedule.microbatches=256")
    assert plan.layout.schedule.name == "1f1b"
    assert plan.runners_up[0].step_s < plan.predicted.step_s


def test_cuts_lean_away_from_a_slow_stage():
    config, model = settled("model=emulated model.layers=12 schedule=1f1b")
    plan = planner.make_plan(config, model, {})
    assert plan.cuts == (6,)
    assert planner.replan(config, model, plan, slowness=(2, 1)).cuts == (4,)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_state_bytes(precision):
    config, model = settled(
        "model.tie_embeddings=true schedule=1f1b mesh.dp=4", train={"precision": precision}
    )
    plan = planner.make_plan(config, model, {})
    weight, moments = (4, 8) if precision == "fp32" else (2, 12)
    tied = model.params["embedding.weight"].numel
    assert sum(s.params for s in plan.stages) == tied + sum(p.numel for p in model.params.values())
    for stage in plan.stages:
        sizes = [stage.weights_gib, stage.gradients_gib, stage.optimizer_gib]
        assert [GIB * size / stage.params for size in sizes] == [weight, 4, moments / 4]


def test_frozen_weights_have_no_gradient_or_moments():
    config, model = settled("lora.rank=4 mesh=single")
    (stage,) = planner.make_plan(config, model, {}).stages
    adapters = sum(param.numel for param in model.params.values() if param.trainable)
    assert (stage.gradients_gib * GIB, stage.optimizer_gib * GIB) == (4 * adapters, 8 * adapters)


@pytest.mark.parametrize(
    ("preset", "layers", "most_kib"), [("tiny", 160, 40), ("emulated", 2000, 4)]
)
def test_a_layer_of_a_deep_model_takes_little_memory_to_plan(preset, layers, most_kib):
    """Anything that is kept for each unit of each run of units would take several times more."""
    config, model = settled(f"model={preset} model.layers={layers} mesh.pp=2")
    work = Workload(config, model, Mesh.of(config.mesh), 1)
    tracemalloc.start()
    try:
        choices = work.stashes.choices(0, len(model.units), work.modes)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes / layers / 1024 < most_kib
    assert {len(choice.recompute) for choice in choices} == {len(model.units)}


def test_runs_of_units_share_a_key_only_if_they_cost_the_same():
    factors = random.Random(0).choices([1, 2], k=24)
    config, model = settled("model=emulated model.layers=24 mesh.pp=2")
    costs = [UnitCost(factor, 1, 1) for factor in (3, *factors, 4)]
    work = Workload(config, model, Mesh.of(config.mesh), 1, units=costs)
    spans = combinations(range(len(costs) + 1), 2)
    pairs = {(work.span_key(start, stop), tuple(costs[start:stop])) for start, stop in spans}
    assert len(pairs) == len(dict(pairs)) == len({run for _, run in pairs})
