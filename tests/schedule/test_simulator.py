from itertools import pairwise

import pytest
from hypothesis import given

from tests.schedule.cases import costed, seeded
from tests.schedule.published import FIGURES
from trainer.errors import InputError
from trainer.schedule.actions import ChunkCost
from trainer.schedule.graph import Graph
from trainer.schedule.registry import NAMES, build
from trainer.schedule.simulator import ideal_idle_fraction, peak_stash, simulate


def idle_s(schedule, f, i, w):
    """Per stage, given a whole stage's times."""
    v = schedule.chunks
    timeline = simulate(schedule, [ChunkCost(f / v, i / v, w / v)] * len(schedule.placement))
    return timeline.span_s * timeline.idle_fraction


@pytest.mark.parametrize(("p", "m"), [(1, 3), (2, 8), (3, 9), (4, 8), (4, 16), (8, 24)])
def test_closed_forms(p, m):
    f, i, w = 5.0, 7.0, 3.0
    for name in ("gpipe", "1f1b"):
        assert idle_s(build(name, p, m), f, i, w) == pytest.approx((p - 1) * (f + i + w))
        assert ideal_idle_fraction(build(name, p, m)) == pytest.approx((p - 1) / (m + p - 1))
    assert peak_stash(build("gpipe", p, m)) == (m,) * p
    assert peak_stash(build("1f1b", p, m)) == tuple(range(p, 0, -1))
    for v in (1, 2, 3, 4):
        schedule = build("interleaved", p, m, v)
        assert idle_s(schedule, f, i, w) == pytest.approx((p - 1) * (f + i + w) / v)
        assert peak_stash(schedule)[0] == pytest.approx(p * (1 + (p - 1) / (p * v)))
    assert idle_s(build("zb_h1", p, m), f, i, w) == pytest.approx((p - 1) * (f + i - w))
    assert idle_s(build("zb_v", p, m), f, f, f) == pytest.approx((p - 1) * f / 2)
    assert peak_stash(build("zb_h1", p, m)) == peak_stash(build("zb_v", p, m)) == (p,) * p


@pytest.mark.parametrize("m", range(4, 14))
def test_interleaved_keeps_its_small_bubble_for_any_microbatch_count(m):
    assert idle_s(build("interleaved", 4, m, 3), 1, 1, 1) == pytest.approx(3)


@pytest.mark.parametrize("figure", FIGURES, ids=lambda f: f"{f.name}-{f.stages}x{f.microbatches}")
def test_published_idle_fractions(figure):
    name, p, m, v, times, transfer, _ = figure
    costs = [ChunkCost(*times)] * (p * v)
    schedule = build(name, p, m, v, costs, transfer)
    assert figure.reached(simulate(schedule, costs, transfer).idle_fraction)


@seeded(60)
@given(costed(stages=6, microbatches=12))
def test_each_action_starts_the_moment_that_it_can(case):
    schedule, costs, delays = case
    timeline = simulate(schedule, costs, delays)
    ends = {
        (action.kind.replace("B", "I"), *action[1:]): end
        for events in timeline.stages
        for action, _, end in events
    }
    for stage, events in enumerate(timeline.stages):
        assert tuple(event.action for event in events) == schedule.actions[stage]
        assert all(a.end_s <= b.start_s for a, b in pairwise(events))
        ready = 0.0
        for (kind, chunk, n), start, end in events:
            source = ("F", chunk - 1, n) if kind == "F" else ("I", chunk + 1, n)
            if kind != "W" and source in ends:
                remote = schedule.placement[source[1]] != stage
                ready = max(ready, ends[source] + remote * delays[min(chunk, source[1])])
            f, i, w = costs[chunk]
            assert abs(start - ready) < 1e-9
            assert abs(end - start - {"F": f, "I": i, "W": w, "B": i + w}[kind]) < 1e-9
            ready = end
    assert Graph(schedule).span_s(costs, delays) == timeline.span_s


@pytest.mark.parametrize("name", NAMES)
def test_one_stage_has_no_transfers_and_never_idles(name):
    schedule = build(name, 1, 3)
    timeline = simulate(schedule, [ChunkCost(1, 2, 3)] * schedule.chunks, transfer_s=5.0)
    assert timeline.transfers == ()
    assert timeline.utilization == (1.0,)


def test_wrong_names_and_chunk_counts_are_refused():
    with pytest.raises(InputError, match="schedule=zb does not exist. Use one of gpipe"):
        build("zb", 2, 4)
    with pytest.raises(InputError, match="schedule.chunks=3 does not go with schedule=zb_v"):
        build("zb_v", 2, 4, 3)
