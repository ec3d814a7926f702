from dataclasses import replace

import numpy as np
import pytest

from tests import cases
from trainer.config.compose import compose
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED
from trainer.planning.costs import documents
from trainer.planning.planner import make_plan
from trainer.schedule.graph import Graph
from trainer.training.dealing import Dealer
from trainer.training.preflight import preflight

JOB = (
    "hardware=cpu mesh.pp=2 mesh.dp=2 data.seq_len=64 schedule=1f1b schedule.microbatches=4 "
    "train.micro_batch_size=2"
)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("documents") / "tokens.npy"
    tokens = rng.integers(1, 256, 40_000)
    ends = np.cumsum(np.ceil(rng.lognormal(2.5, 1.5, 4000)).astype(int))
    tokens[ends[ends < len(tokens)]] = 0
    np.save(path, tokens)
    return f"data.path={path} data.eos_id=0"


def job(overrides):
    config, model = preflight(compose(f"{JOB} {overrides}".split()), None)
    return config, model, make_plan(config, model, {}), open_data(config, model.vocab)[0]


def shares(overrides, first=16):
    config, model, plan, data = job(overrides)
    dealer, layout = Dealer(config, model, data), plan.layout
    found = [dealer.share(layout, replica, first) for replica in range(layout.mesh.dp)]
    return found, data.read(first, layout.global_batch_size)


def test_pairs_stop_at_documents_and_at_the_window():
    positions = np.array([[0, 1, 2, 3], [0, 1, 0, 1]])
    assert documents.visible_pairs(positions).tolist() == [10, 6]
    assert documents.visible_pairs(positions, window=2).tolist() == [7, 6]


def test_a_window_bounds_what_a_long_document_costs():
    whole, halves = np.arange(64)[None], np.arange(64)[None] % 32

    def ratio(overrides):
        costs = documents.SequenceCosts(*job(overrides)[:2])
        return costs.attention_flops(whole)[0] / costs.attention_flops(halves)[0]

    assert ratio("") == pytest.approx(65 / 33)
    assert ratio("model.family=mistral model.sliding_window=4") == pytest.approx(250 / 244)


def test_the_pair_share_is_that_of_the_users_documents(tmp_path):
    np.save(path := tmp_path / "tokens.npy", np.tile([1] * 15 + [0], 400))

    def share(overrides):
        return documents.pair_share(*preflight(compose(f"{JOB} {overrides}".split()), None))

    assert share(f"data.path={path} data.eos_id=0") == pytest.approx(17 / 65)
    assert share(f"data.path={path} data.eos_id=0 data.document_mask=false") == 1
    assert share(f"data.path={tmp_path}/later.npy") == share("") == 1


def test_dealing_evens_out_replicas_and_puts_light_microbatches_at_the_ends():
    costs = np.array([9.0, 8, 7, 6, 4, 3, 2, 1])
    assert costs[documents.deal(costs, 2, 1)][..., 0].tolist() == [[1, 6, 9, 4], [2, 7, 8, 3]]
    assert costs[documents.deal(costs, 2, 2)].sum(axis=2).tolist() == [[10, 10], [10, 10]]
    assert documents.deal(np.ones(8), 2, 2).ravel().tolist() == list(range(8))


@pytest.mark.parametrize("replicas", [2, 9, 17])
def test_a_step_keeps_its_sequences_and_groups_stay_small(packed, replicas):
    found, whole = shares(f"{packed} mesh.dp={replicas}")
    places = np.concatenate([share.global_indices for share in found])
    assert sorted(places) == list(range(8 * replicas)) != places.tolist()
    for replica, share in enumerate(found):
        group = documents.dealing_group(replicas, replica)
        assert replica in group and 1 < len(group) <= 8
        assert set(share.global_indices // 8) <= set(group)
        for own, array in zip(share.sequences, whole, strict=True):
            assert (own == array[share.global_indices]).all()


def test_costs_are_known_with_and_without_dealing_and_rates_do_not_change_it(packed):
    dealt, plain = (shares(f"{packed} schedule.balance={on}")[0] for on in (True, False))
    assert [n for share in plain for n in share.global_indices] == list(range(16))
    even, uneven = (np.array([share.microbatch_costs for share in s]) for s in (dealt, plain))
    assert even.sum() == pytest.approx(uneven.sum())
    assert np.ptp(even) < np.ptp(uneven) and np.ptp(even.sum(1)) < np.ptp(uneven.sum(1))
    elsewhere = shares(f"{packed} hardware.attention_efficiency=0.01")[0]
    assert elsewhere[1].microbatch_costs != dealt[1].microbatch_costs
    assert (elsewhere[1].global_indices == dealt[1].global_indices).all()


@pytest.mark.parametrize(
    "overrides", ["model=emulated", "data.document_mask=false", "model.attention=unfused"]
)
def test_nothing_is_dealt_where_documents_do_not_change_the_cost(packed, overrides):
    found = shares(f"{packed} {overrides}")[0]
    assert found[1].global_indices.tolist() == list(range(8, 16))
    assert found[1].microbatch_costs == ()


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_the_simulation_agrees_with_the_plan_and_finds_a_gain(packed, schedule):
    config, model, plan, data = job(f"{packed} schedule={schedule} data.seq_len=256")
    span_s = documents.uneven_span_s(Graph(plan.layout.schedule), plan, [1.0] * 4)
    assert span_s == pytest.approx(plan.predicted.span_s)
    assert 0 < Dealer(config, model, data).gain(plan, 0) < 0.5


def short_step(world, overrides):
    session = cases.session(world, overrides)
    batches = session.batches(3, 24, end=31)
    trained = [(batch.labels != IGNORED).any(1).tolist() for batch in batches]
    probe = session.probe_batches(3, 24)[0].tokens.tolist()
    result = session.engine.train_batch(batches, 0.0)
    return replace(result, timings=None), sum(trained, []), probe


def test_a_dealt_short_step_with_dropout_computes_the_same(pool, packed):
    given = f"{packed} mesh.pp=1 mesh.dp=2 data.seq_len=64 model.dropout=0.3"
    dealt, plain = (pool(2).run(short_step, f"{given} schedule.balance={b}") for b in (True, False))
    assert plain[0][1] + plain[1][1] == [True] * 7 + [False] * 5 != dealt[0][1] + dealt[1][1]
    assert dealt[0][0].divisor == plain[0][0].divisor > 0
    assert dealt[0][0].loss == pytest.approx(plain[0][0].loss, rel=1e-6)
    assert dealt[0][0].grad_norm == pytest.approx(plain[0][0].grad_norm, rel=1e-5)
    assert [rank[2] for rank in dealt] == [rank[2] for rank in plain]
