"""Transfers that occupy their links."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu.spinning import play
from tests.schedule.cases import costed, seeded
from trainer.schedule.actions import ChunkCost, Lead, Receive, Send
from trainer.schedule.checker import check
from trainer.schedule.links import SlowLink, transfer_times
from trainer.schedule.posting import posted_early, posted_late
from trainer.schedule.registry import build
from trainer.schedule.simulator import simulate
from trainer.schedule.transfers import programs

STAGE = ChunkCost(1 / 3, 1 / 3, 1 / 3)


def over(placement, links):
    """`links` has a pair of stages' ports, busy time and delay."""
    slow = [SlowLink(pair, *figures, lead=0) for pair, figures in links.items()]
    found = (links.get(tuple(sorted(hop)), (None, 0, 0)) for hop in pairwise(placement))
    return transfer_times([busy_s + delay_s for _, busy_s, delay_s in found], slow)


def period(links, leads, span_s=lambda *case: simulate(*case).span_s):
    """The time of one more microbatch under 1F1B, where a stage takes 1."""
    stages = len(leads) + 1
    few, many = (build("1f1b", stages, count, lead=Lead(0, leads)) for count in (60, 120))
    times = [STAGE] * stages, over(few.placement, links)
    return (span_s(many, *times) - span_s(few, *times)) / 60


@pytest.mark.parametrize(
    ("busy_s", "delay_s", "lead", "wanted"),
    [(1, 0, 0, 2), (1, 0, 2, 1), (2, 0, 2, 2), (0, 1.5, 0, 2.5), (0, 1.5, 3, 1)],
)
def test_a_lead_hides_a_link_unless_that_is_busier_than_a_stage(busy_s, delay_s, lead, wanted):
    assert period({(0, 1): ((0, 1), busy_s, delay_s)}, (lead,)) == pytest.approx(wanted)


def test_stages_on_one_host_share_its_port():
    """The middle stage sends to both sides, and so takes twice as long as either link."""
    shared = {(0, 1): ((0, 1), 1, 0), (1, 2): ((1, 2), 1, 0)}
    own = {(0, 1): ((0, 1), 1, 0), (1, 2): ((2, 3), 1, 0)}
    assert period(own, (4, 4)) == pytest.approx(1)
    assert period(shared, (4, 4)) == pytest.approx(2, rel=0.1)


def test_on_nccls_streams_a_busy_link_needs_a_group_for_each_direction():
    def played(has_two_groups):
        def span_s(schedule, costs, transfer_s):
            slow = transfer_s.slow_links if has_two_groups else ()
            planned = simulate(schedule, costs, transfer_s)
            late = posted_late(programs(schedule, costs, transfer_s), planned, slow)
            return play(late, planned, slow).span_s

        return period({(0, 1): ((0, 1), 1, 0)}, (2,), span_s)

    assert played(has_two_groups=True) == pytest.approx(1)
    assert played(has_two_groups=False) >= 2 - 1e-9


def test_on_gloo_a_slow_links_receives_go_ahead_of_the_sends_and_nothing_else_moves():
    schedule = build("zb_h1", 3, 8, lead=Lead(0, (2, 0)))
    link = SlowLink((0, 1), (0, 1), busy_s=1, delay_s=0, lead=2)
    first, middle, last = programs(schedule, [STAGE] * 3, transfer_times([1, 0], [link]))

    def crosses(step, kind):
        return isinstance(step, kind) and sorted(step.transfer.hop) == [0, 1]

    for program in (first, middle):
        early = posted_early(program, [link])
        for is_moved in (True, False):
            before, after = (
                [step for step in own if crosses(step, Receive) == is_moved]
                for own in (program, early)
            )
            assert before == after
    order = [type(step) for step in posted_early(first, [link]) if crosses(step, Send | Receive)]
    assert order[:4] == [Receive, Receive, Receive, Send]
    assert posted_early(last, [link]) == last


@seeded(60)
@given(costed(stages=5, microbatches=12, leads=True), st.randoms(use_true_random=True))
def test_no_link_carries_two_transfers_at_once_and_no_program_deadlocks(case, random):
    schedule, costs, _ = case
    pairs = {tuple(sorted(hop)) for hop in pairwise(schedule.placement) if hop[0] != hop[1]}
    links = {pair: (pair, random.uniform(0, 4), random.choice([0, 3])) for pair in sorted(pairs)}
    transfer_s = over(schedule.placement, links)
    timeline = simulate(schedule, costs, transfer_s)
    for pair, (_, busy_s, delay_s) in links.items():
        for hop in (pair, pair[::-1]):
            own = [each for each in timeline.transfers if each.transfer[2:] == hop]
            assert all(each.arrived_s >= each.sent_s + busy_s + delay_s - 1e-9 for each in own)
            arrivals = sorted(each.arrived_s for each in own)
            assert all(later - earlier >= busy_s - 1e-9 for earlier, later in pairwise(arrivals))
    check(schedule, programs(schedule, costs, transfer_s))
