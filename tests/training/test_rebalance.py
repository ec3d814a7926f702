"""Live re-cuts on real ranks. Most are ordered by the test, so that none depends on a clock."""

import errno
import json
import weakref
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.training.runs import TINY, column, saved, summary, train_on_rank
from tests.transformers_backend import tiny
from trainer.config.compose import compose
from trainer.diagnosis.recutting import Proposal, RecutPolicy
from trainer.errors import InputError, RunError
from trainer.planning.planner import make_plan
from trainer.training.preflight import ready

REAL = (
    "model.layers=4 model.tie_embeddings=true model.dropout=0.1 mesh.pp=2 train.micro_batch_size=1 "
    "train.steps=5 optim.decay_steps=9 partition=manual"
)
ANY_MODEL = (
    "mesh.pp=2 train.micro_batch_size=1 train.global_batch_size=4 train.steps=5 memory=none "
    "optim.decay_steps=9 partition=manual schedule=1f1b wandb.mode=disabled"
)
TWO_STAGES = f"{REAL} partition.cuts=[2] partition.rebalance=true"


def whole_state(world, engine):
    """Every rank's fragments joined by global name, and the weights that compute, as bytes."""
    import torch

    def raw(tensor):
        return tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes()

    own = [
        ((f.param.name, repr(f.shard), name), f.offset, raw(values))
        for f in engine.store.fragments()
        for name, values in f.values.items()
        if f.primary
    ]
    place = world.rank % engine.layout.mesh.stage_size
    weights = {(name, place): raw(w) for name, w in engine.store.weights.items() if w.requires_grad}
    for name, parts in engine.store.frozen().items():
        weights |= {(name, place, key): raw(values) for key, values in parts.items()}
    joined, pieces = {"updates": engine.store.updates}, []
    for fragments, held in world.all_gather((own, weights)):
        pieces += fragments
        for key, values in held.items():
            assert joined.setdefault(key, values) == values, f"the copies of {key} differ"
    for key, _, values in sorted(pieces):
        joined[key] = joined.get(key, b"") + values
    return joined


def order_recuts(stack, world, cuts_after):
    """`cuts_after` has the new cuts by the step after which they are made."""
    observe, seen = RecutPolicy.observe, []

    def propose(self, steps_left):
        if not (cuts := cuts_after.get(seen[-1])):
            return None
        config = replace(self._config, partition=replace(self._config.partition, cuts=cuts))
        return Proposal(make_plan(config, self._model, {}), 0.25)

    def observing(self, record):
        seen.append(record.step)
        observe(self, record)

    stack.enter_context(patch.multiple(RecutPolicy, propose=propose, observe=observing))


def checked_recuts(stack, world, cuts_after, in_memory=True):
    """Each move must keep every bit, and free the old engine before it builds the new one."""
    from trainer.training import rebalance

    order_recuts(stack, world, cuts_after)
    move, build, old = rebalance.Rebalancer.move, rebalance.Engine, []

    def moving(self, step, proposal):
        engine = self._session.engine
        before = whole_state(world, engine)
        storages = [tensor.untyped_storage() for tensor in engine.store.tensors()]
        old[:] = map(weakref.ref, [engine, *storages])
        del engine, storages
        assert move(self, step, proposal)
        assert self._session.layout.bounds == proposal.plan.layout.bounds
        assert whole_state(world, self._session.engine) == before
        return True

    def building(*args, **kwargs):
        assert not (kept := [type(ref()) for ref in old if ref() is not None]), kept
        return build(*args, **kwargs)

    stack.enter_context(patch.object(rebalance.Rebalancer, "move", moving))
    stack.enter_context(patch.object(rebalance, "Engine", building))
    if not in_memory:
        stack.enter_context(patch("trainer.checkpoint.snapshot.free_host_bytes", lambda: 0))


@pytest.mark.parametrize(
    ("job", "cuts"),
    [
        ("mesh.dp=2 memory.zero=1", ([2], [0.5], [3])),
        ("mesh.dp=2 memory.zero=1 schedule=zb_v", ([1, 2, 3], [0.5, 1, 3], [1.5, 3, 3.5])),
        ("model=tiny_moe model.hidden=32 mesh.dp=2 mesh.ep=2 memory.zero=1", ([2], [1], [3])),
        ("mesh.tp=2 train.precision=bf16 memory.offload=optimizer", ([2], [3], [1])),
        ("mesh.cp=2 mesh.dp=1 lora.rank=2 lora.quantize=nf4 model.hidden=64", ([2], [3], [1])),
        ("train.batch_ramp=[[2,2],[4,3]] data.eval_fraction=0.01 optim=sgd", ([2], [3], [1])),
    ],
    ids=["1f1b", "zb_v", "experts", "tp and offload", "cp and 4 bits", "ramp"],
)
def test_a_recut_keeps_the_state_and_gives_the_losses_of_a_restart(run, job, cuts):
    assert_like_restarts(run, f"{job} {REAL}", cuts)


@pytest.fixture
def run_any_model(pool, tmp_path, monkeypatch):
    """This is `run` without the shape of the tiny native model."""
    monkeypatch.chdir(tmp_path)

    def start(overrides, mishap=None, *args):
        config = ready(compose(f"run.dir=run {overrides}".split()))
        return pool(2).run(train_on_rank, config, mishap, *args)[0]

    return start


def test_a_recut_moves_a_users_own_model_with_its_shared_layer(run_any_model):
    job = "model=custom model._target_=tests.users_models.awkward data.seq_len=16"
    assert_like_restarts(run_any_model, f"{job} {ANY_MODEL}", ([2], [1], [3]))


def test_a_recut_moves_a_model_of_transformers_with_its_routing_biases(run_any_model, tmp_path):
    source = tiny.save_tiny(tiny.small_settings("glm4_moe"), tmp_path / "source")
    job = f"model.pretrained={source} {' '.join(tiny.documents(tmp_path))} model.router_loss=0"
    assert_like_restarts(run_any_model, f"{job} {ANY_MODEL}", ([1], [2], [1]))
    assert summary()["expert_load"]


def assert_like_restarts(run, job, cuts):
    first, second, third = (str(each).replace(" ", "") for each in cuts)
    live = f"{job} partition.cuts={first} partition.rebalance=true checkpoint.every=1"
    outcome = run(live, checked_recuts, {2: cuts[1], 3: cuts[2]}, "zb_v" not in job)
    assert outcome.result == 0
    assert f"Cut again for step 3, from {first} to {second}" in outcome.said
    assert column("pipeline/recuts") == [0, 0, 1, 2, 2]
    for last, given in ((2, first), (3, second), (5, third)):
        run(f"{job} partition.cuts={given} train.steps={last} run.dir=restarted")
    for name in ("train/loss", "train/grad_norm"):
        assert column(name) == column(name, "restarted")
    assert json.loads(Path("run/plan.json").read_text())["cuts"] == cuts[2]


def failing_to_build(stack, world, cuts_after):
    order_recuts(stack, world, cuts_after)
    stack.enter_context(patch("trainer.training.rebalance.Engine", side_effect=RunError("Lost.")))


@pytest.mark.parametrize("every", [0, 2])
def test_a_run_that_dies_in_a_move_resumes_with_the_newest_cuts(run, every):
    job = f"{TWO_STAGES} checkpoint.every={every}"
    assert run(job, failing_to_build, {3: [1]}).result == "Lost."
    assert saved() == ["step-2"] * bool(every)
    assert run(job, order_recuts, {}).result == 0
    assert json.loads(Path("run/plan.json").read_text())["cuts"] == [1]
    assert column("pipeline/recuts") == [0] * every + [1] * (5 - every)
    assert [(r["step"], r["cuts"]) for r in summary()["recuts"]] == [(every + 1, [1])]
    run(f"{job} train.steps=6 partition.cuts=[3]", order_recuts, {})
    assert json.loads(Path("run/plan.json").read_text())["cuts"] == [3]
    assert [recut["step"] for recut in summary()["recuts"]] == [every + 1]


def test_another_job_in_the_folder_of_a_failed_one_does_not_inherit_its_recuts(run):
    job = f"{TWO_STAGES} checkpoint.every=0"
    assert run(job, failing_to_build, {1: [1]}).result == "Lost."
    assert run(f"{job} model.layers=3 train.steps=1", order_recuts, {}).result == 0
    assert summary()["recuts"] == [] and column("pipeline/recuts") == [0]


def without_room(stack, world, cuts_after):
    order_recuts(stack, world, cuts_after)
    if world.rank == 1:
        full = OSError(errno.ENOSPC, "No space left on device")
        stack.enter_context(patch("os.posix_fallocate", side_effect=full))
    stack.enter_context(patch("trainer.checkpoint.snapshot.free_host_bytes", lambda: 0))


def test_a_recut_that_has_no_room_anywhere_is_called_off(run):
    outcome = run(TWO_STAGES, without_room, {2: [1], 3: [1]})
    assert outcome.result == 0
    assert outcome.said.count("could not write what a re-cut needs: No space left") == 1
    assert column("pipeline/recuts") == [0] * 5
    assert not Path("run/recuts.json").exists()


def on_two_full_hosts(stack, world, cuts_after):
    order_recuts(stack, world, cuts_after)
    stack.enter_context(patch.object(world, "host", f"node{world.rank}"))
    stack.enter_context(patch("trainer.training.run.require_room_to_offload"))
    stack.enter_context(patch("trainer.checkpoint.snapshot.free_host_bytes", lambda: 0))


def test_a_recut_that_the_offloaded_optimizer_cannot_follow_is_called_off(run):
    outcome = run(f"{TWO_STAGES} memory.offload=optimizer", on_two_full_hosts, {2: [1]})
    assert outcome.result == 0
    assert "the offloaded optimizer cannot follow: node1 has room for 0 GiB" in outcome.said
    assert column("pipeline/recuts") == [0] * 5


def with_simulated_times(stack, world):
    """The real policy decides, but on steps in which rank 1 is 1.6 times as slow."""
    from tests.report.simulated import Cluster

    observe, cluster = RecutPolicy.observe, Cluster(slow_ranks={1: 1.6}, noise=0)

    def observing(self, record):
        observe(self, cluster.record(self._model, self._diagnosis._plan, record.step))

    stack.enter_context(patch.object(RecutPolicy, "observe", observing))
    stack.enter_context(patch("trainer.backends.emulated.units._Pace.wait"))


def test_a_slow_rank_is_relieved_during_a_ramp_and_the_records_show_it(run):
    job = (
        "model=emulated model.hidden=null model.layers=10 mesh.pp=2 partition=uniform "
        "train.micro_batch_size=1 train.global_batch_size=12 train.batch_ramp=[[14,8]] "
        "train.steps=16 partition.rebalance=true"
    )
    outcome = run(job, with_simulated_times)
    (recut,) = summary()["recuts"]
    assert (recut["step"], recut["old_cuts"], recut["cuts"]) == (7, [5], [6])
    assert recut["measured_gain"] == pytest.approx(recut["promised_gain"], abs=0.01)
    assert f"and won {recut['measured_gain']:.0%}." in outcome.said
    assert summary()["pipeline/recuts"] == 1
    plan = json.loads(Path("run/plan.json").read_text())
    assert (plan["cuts"], plan["global_batch_size"]) == ([6], 12)
    assert "<h2>Re-cuts" in Path("run/report.html").read_text()


def watching_the_collector(stack, world):
    import gc

    def note(phase, facts):
        if phase == "start" and not gc.isenabled():
            generations.append(facts["generation"])

    def check():
        gc.callbacks.remove(note)
        assert gc.isenabled()
        assert generations == [0, 2, 0, 2, 0]

    generations = []
    gc.callbacks.append(note)
    stack.callback(check)
    stack.enter_context(patch("trainer.garbage._FULL_EVERY", 2))


def test_garbage_is_collected_once_after_each_step_and_at_no_other_time(run):
    assert run("mesh.pp=2 train.steps=5", watching_the_collector).result == 0


def counting_tensors(stack, world):
    """Python's collector is off, so tensors that only a full collection frees would pile up."""
    import gc

    import torch

    from trainer.garbage import collect_garbage

    def collecting(step):
        collect_garbage(step)
        if step in (2, 5):
            counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

    def check():
        assert len(counts) == 2 and counts[1] <= counts[0], counts

    counts = []
    stack.callback(check)
    stack.enter_context(patch("trainer.training.loop.collect_garbage", collecting))


def test_tensors_do_not_pile_up_between_full_collections(run):
    job = "model=tiny_moe model.hidden=32 mesh.pp=2 schedule=zb_h1 memory=recompute train.steps=5"
    job += " data.eval_fraction=0.1 train.eval_every=1 train.eval_batches=1 checkpoint.every=1"
    assert run(job, counting_tensors).result == 0


def refusal_on_a_full_host(world, config):
    from trainer.training.loop import train

    with (
        patch("trainer.checkpoint.snapshot.free_host_bytes", lambda: 1000),
        patch("trainer.training.session.Engine", side_effect=AssertionError),
        pytest.raises(InputError) as refusal,
    ):
        train(config, world, lambda: 0, lambda facts: None)
    return str(refusal.value)


def test_a_host_that_cannot_hold_the_offloaded_optimizer_is_refused_at_once(pool, tmp_path):
    config = ready(compose(f"{TINY} mesh.pp=2 memory.offload=optimizer run.dir={tmp_path}".split()))
    for said in pool(2).run(refusal_on_a_full_host, config):
        assert said.startswith("memory.offload=optimizer does not fit")
