import random
from itertools import combinations, pairwise

import pytest

from tests.planning.plans import planned, settled
from trainer.planning.search import partition


def all_bounds(units, parts):
    return [(0, *inner, units) for inner in combinations(range(1, units), parts - 1)]


@pytest.mark.parametrize("seed", range(4))
def test_min_max_equals_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(60):
        costs = [
            rng.choice([0, 1, rng.random(), 9 * rng.random()]) for _ in range(rng.randint(1, 11))
        ]
        slowness = [rng.choice([1, 1, 2.5]) for _ in range(rng.randint(1, len(costs)))]

        def weight(part, start, stop, costs=costs, slowness=slowness):
            return slowness[part] * sum(costs[start:stop])

        def heaviest(bounds):
            return max(weight(part, *span) for part, span in enumerate(pairwise(bounds)))

        cuts = all_bounds(len(costs), len(slowness))
        found = partition.min_max(rng.choice(cuts), weight)
        assert found in cuts
        assert heaviest(found) == min(map(heaviest, cuts))


@pytest.mark.parametrize("name", ["1f1b", "gpipe", "zb_h1"])
def test_planned_cuts_equal_brute_force(name):
    rng = random.Random(name)
    for _ in range(15):
        factors = [rng.uniform(0.2, 4) for _ in range(rng.randint(5, 12))]
        stages = rng.randint(2, 5)
        plan = planned(
            "model=emulated",
            model={"layers": len(factors), "layer_factors": factors},
            mesh={"pp": stages},
            schedule={"kind": name, "microbatches": rng.choice([1, 3, 8])},
        )
        costs = [0, *factors, 0]
        best = min(
            max(sum(costs[start:stop]) for start, stop in pairwise(bounds))
            for bounds in all_bounds(len(costs), stages)
        )
        assert max(stage.work_s for stage in plan.stages) == pytest.approx(0.03 * best)


def test_ties_go_to_the_more_even_memory():
    # The free layers can sit on either stage, and the first stage stashes more of each.
    model = {"layers": 6, "layer_factors": [1, 0, 0, 0, 0, 1]}
    schedule = {"kind": "1f1b", "microbatches": 8}

    def fullest(cuts=None):
        kind = "manual" if cuts else "profile"
        plan = planned(
            "model=emulated", model=model, schedule=schedule, partition={"kind": kind, "cuts": cuts}
        )
        return max(stage.memory_gib for stage in plan.stages)

    others = [fullest([cut]) for cut in range(1, 6)]
    assert fullest() == min(others) < max(others)


def test_uniform_cuts_whole_layers_while_it_can():
    _, model = settled(model={"layers": 6})

    def cuts(chunks):
        return [model.cut(bound) for bound in partition.uniform(model, range(chunks))[1:-1]]

    assert cuts(3) == [2, 4]
    assert cuts(4) == [2, 3, 5]
    assert cuts(12) == [n / 2 for n in range(1, 12)]
    assert cuts(14) == [n / 2 for n in range(13)]


@pytest.mark.parametrize("name", ["interleaved", "zb_v"])
def test_uniform_shares_spare_layers_among_the_stages(name):
    plan = planned(f"model=emulated model.layers=10 mesh.pp=4 partition=uniform schedule={name}")
    assert sorted(round(stage.work_s / 0.03) for stage in plan.stages) == [2, 2, 3, 3]
