"""Slow links change the transfers and the order of actions, and nothing of the mathematics."""

from contextlib import closing

import pytest

from tests.cases import assert_matches, checks, planned
from tests.data.tree_records import write_records
from tests.engine.test_parity_trees import JOB
from tests.engine.test_parity_trees import planned as planned_on_trees
from tests.launch.network import linked_hosts
from tests.pool import Ranks
from trainer.config.mesh import Mesh
from trainer.training.links import in_rounds, used_pairs
from trainer.verify.run import compare

FAR = "hardware.p2p_latency_ms=5"
NARROW = "hardware.devices_per_node=2 hardware.network_gbit_per_s=0.05"
MANY = "schedule.microbatches=8 train.micro_batch_size=1"


def _checks_with_a_lead(world, overrides):
    layout = planned(world, overrides)[2].layout
    assert layout.slow_links
    assert sum(layout.schedule.lead.links)
    return checks(world, overrides)


@pytest.mark.parametrize(
    "options",
    [
        f"{FAR} mesh.pp=4 schedule=zb_h1 model.tie_embeddings=true",
        f"{FAR} mesh.pp=2 mesh.tp=2 schedule=interleaved schedule.chunks=2 train.precision=bf16",
        f"{FAR} mesh.pp=2 mesh.dp=2 model=tiny_moe mesh.ep=2",
        f"{NARROW} mesh.pp=4 schedule=1f1b memory=recompute",
    ],
)
def test_rows_match_one_plain_process(pool, options):
    assert_matches(pool(4), f"{MANY} {options}", _checks_with_a_lead)


def _differing_on_trees(world, overrides):
    job = planned_on_trees(world, overrides)
    assert job[2].slow_links[0].is_far
    return [check for check in compare(*job) if not check.matches]


def test_microbatches_of_any_length_cross_a_far_link(pool, models, tmp_path):
    job = f"{JOB} data.path={write_records(tmp_path, 0)} model.pretrained={models / 'llama'}"
    assert not pool(2).run(_differing_on_trees, f"{job} mesh.pp=2 {FAR}")[0]


def test_the_links_that_a_mesh_uses_are_timed_in_few_rounds():
    pairs = used_pairs([1] * 4, Mesh(2, 1, 2, False))
    assert pairs == {(0, 1), (1, 2), (2, 3), (0, 3), (0, 2), (1, 3)}
    assert in_rounds(sorted(pairs)) == [(0, 1), (2, 3), (0, 2), (1, 3), (0, 3), (1, 2)]
    assert used_pairs([2, 1], Mesh(3, 1, 1, False)) == {(0, 1)}


def _plan_on_hosts(world, overrides):
    return planned(world, f"{MANY} partition=uniform hardware.devices_per_node=1 {overrides}")[2]


@pytest.mark.root
def test_a_job_finds_its_slow_link_by_itself_unless_it_is_described():
    with linked_hosts("alpha", "beta") as hosts, closing(Ranks(2, hosts=hosts)) as ranks:
        hosts[1].throttle(10e6)
        plan = ranks.run(_plan_on_hosts, "mesh.pp=2")[0]
        described = ranks.run(_plan_on_hosts, "mesh.pp=2 hardware.network_gbit_per_s=100")[0]
    assert 2e6 < plan.network.link(0, 1).bytes_per_s < 11e6
    assert "the slow link between stages 0 and 1" in plan.limit
    assert not described.layout.slow_links
