import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests import cases
from trainer.config.mesh import Mesh
from trainer.training.describe import describe


def _is_deepspeeds(world):
    from deepspeed.pipe import PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe.engine import PipelineEngine

    engine = cases.session(world, "mesh.pp=2 model.tie_embeddings=true").engine
    assert isinstance(engine, PipelineEngine) and isinstance(engine.module, PipelineModule)
    return sum(isinstance(spec, TiedLayerSpec) for spec in engine.module._layer_specs)


def test_the_engine_is_a_deepspeed_pipeline(pool):
    assert pool(2).run(_is_deepspeeds) == [2, 2]


def _new_groups_for_a_second_plan(world):
    import torch.distributed as dist

    mesh = "mesh.pp=2 mesh.tp=2 model.tie_embeddings=true model.kv_heads=1"
    cases.session(world, f"{mesh} partition=manual partition.cuts=[1]").step(1, 0.01)
    before = dist.get_pg_count()
    cases.session(world, f"{mesh} partition=manual partition.cuts=[2.5]").step(1, 0.01)
    return dist.get_pg_count() - before


def test_groups_outlive_a_plan(pool):
    assert pool(4).run(_new_groups_for_a_second_plan) == [0] * 4


def _against_torch(world, overrides):
    import torch

    from trainer.nn.batch import microbatches
    from trainer.nn.weights import random_weights
    from trainer.verify.models import plain_model

    session = cases.session(world, overrides)
    config, model, size = (
        session.config,
        describe(session.config),
        session.layout.global_batch_size,
    )
    draw, optim = random_weights(model, 0), config.optim
    weights = {name: draw(p, p.shard()).requires_grad_() for name, p in model.params.items()}
    groups = [
        {"params": [w for n, w in weights.items() if "norm" not in n]},
        {"params": [w for n, w in weights.items() if "norm" in n], "weight_decay": 0},
    ]
    if optim.kind == "adamw":
        plain = torch.optim.AdamW(groups, 0.01, tuple(optim.betas), optim.eps, optim.weight_decay)
    else:
        plain = torch.optim.SGD(groups, 0.01, optim.betas[0], weight_decay=optim.weight_decay)
    for step in range(4):
        session.step(step + 1, 0.01)
        (batch,) = microbatches(session.data.read(step * size, size), size, world.device)
        plain.zero_grad()
        (
            plain_model(config, model)[0].losses(weights, batch).sum() / (batch.labels >= 0).sum()
        ).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), optim.clip)
        plain.step()
    for part in session.engine.store.fragments():
        ours = part.values["weight"]
        theirs = weights[part.param.name].detach().flatten()[part.offset :][: len(ours)]
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm(), part.param.name


@pytest.mark.parametrize(
    "optim", ["optim.eps=1e-3", "optim=sgd optim.betas=[0.9,0] optim.weight_decay=0.1"]
)
def test_updates_are_pytorchs_and_norms_do_not_decay(pool, optim):
    pool(4).run(_against_torch, f"mesh.pp=2 mesh.dp=2 memory.zero=1 {optim}")


def _poisoned(world, overrides):
    import torch

    session = cases.session(world, overrides)
    session.step(1, 0.01)

    def state():
        return torch.cat(
            [v for part in session.engine.store.fragments() for v in part.values.values()]
        )

    before = state()
    with ExitStack() as stack:
        if world.rank == 0:  # one gradient on one rank, where the loss stays finite
            norm = session.engine.context.parameters["layers.0.mlp.norm.weight"]
            stack.enter_context(norm.register_hook(lambda grad: grad * math.inf))
        skipped = session.step(2, 0.01).skipped
    return (
        skipped,
        torch.equal(before, state()),
        session.step(3, 0.01).skipped,
        session.engine.store.updates,
    )


@pytest.mark.parametrize("options", ["memory.zero=0", "memory.zero=1 train.precision=bf16"])
def test_a_gradient_that_is_not_finite_skips_the_update_on_every_rank(pool, options):
    assert pool(4).run(_poisoned, f"mesh.pp=2 mesh.dp=2 {options}") == [(True, True, False, 2)] * 4


def _unsupervised(world):
    session = cases.session(world, "mesh.pp=2")
    batches = [replace(batch, labels=batch.labels * 0 - 100) for batch in session.batches(1, 0)]
    trained = session.engine.train_batch(batches, 0.01)
    return trained.loss, trained.skipped, session.engine.store.updates


def test_a_step_with_nothing_to_learn_changes_nothing(pool):
    assert pool(2).run(_unsupervised) == [(0, False, 0)] * 2


def _collectives(world, overrides):
    import torch.distributed as dist

    session, counts = cases.session(world, overrides), Counter()

    def counting(name, real):
        def call(*args, **kwargs):
            counts[name] += session.engine.context.tp.group in (*args[1:], *kwargs.values())
            return real(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
            stack.enter_context(patch.object(dist, name, counting(name, getattr(dist, name))))
        session.step(1, 0.01)
    return counts


@pytest.mark.parametrize(
    "options", ["schedule=1f1b", "schedule=zb_h1 lora.rank=2 memory=selective"]
)
@pytest.mark.parametrize(
    ("sequence_parallel", "megatrons"),
    [
        ("false", {"all_reduce": 4}),
        ("true", {"all_gather_into_tensor": 6, "reduce_scatter_tensor": 4}),
    ],
)
def test_a_layer_takes_no_more_collectives_than_megatrons(
    pool, sequence_parallel, megatrons, options
):
    mesh = f"mesh.pp=1 mesh.tp=2 mesh.sequence_parallel={sequence_parallel} schedule.microbatches=1"
    two, three = (
        pool(2).run(_collectives, f"{mesh} {options} model.layers={n}")[0] for n in (2, 3)
    )
    assert three - two == megatrons


def _groups(world, overrides):
    import torch.distributed as dist

    engine = cases.session(world, overrides).engine
    groups = engine.context.tp.group, engine.mpu.get_data_parallel_group()
    peers = {stage: each.peer for stage, each in engine._executor._transport._outgoing.items()}
    return *map(dist.get_process_group_ranks, groups), peers


def test_the_real_groups_are_those_of_the_mesh(pool):
    mesh = Mesh(2, 2, 2)
    for rank, found in enumerate(pool(8).run(_groups, "mesh.pp=2 mesh.tp=2 mesh.dp=2")):
        stage, dp, _, tp = mesh.place(rank)
        tp_peers, dp_peers = [rank - tp, rank - tp + 1], [stage * 4 + tp, stage * 4 + tp + 2]
        assert found == (tp_peers, dp_peers, {1 - stage: rank ^ 4})


def _deepspeeds_topology(world):
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    topology = PipeModelDataParallelTopology(4, 2, 8)
    return [topology.get_axis_comm_lists(axis) for axis in ("model", "data", "pipe")]


def test_every_rank_of_mesh64_has_its_groups_and_neighbours(pool):
    mesh = Mesh(4, 2, 8)
    tp_groups, dp_groups, pipelines = pool(1).run(_deepspeeds_topology)[0]
    for rank in range(64):
        stage, dp, _, tp = mesh.place(rank)
        assert [mesh.rank(stage, dp, tp=n) for n in range(2)] == [rank - tp, rank - tp + 1]
        assert [rank - tp, rank - tp + 1] in tp_groups
        assert list(range(16 * stage + tp, 16 * stage + 16, 2)) in dp_groups
        assert [mesh.rank(n, dp, tp=tp) for n in range(4)] == list(range(rank % 16, 64, 16))
        assert list(range(rank % 16, 64, 16)) in pipelines


def _account(world, overrides):
    session = cases.session(world, overrides)
    session.engine.watch.laps()
    return session.step(1, 0.01).timings


def test_the_account_of_a_step_is_whole(pool):
    overrides = "mesh.pp=2 mesh.tp=2 mesh.dp=2 memory=recompute schedule=zb_h1"
    accounts = pool(8).run(_account, overrides)
    assert [len(account.events) for account in accounts] == [9, 0, 0, 0, 9, 0, 0, 0]
    for step in (account.totals for account in accounts):
        parts = step.forward_s, step.backward_s, step.recompute_s, step.tp_s, step.wait_s
        parts += step.data_s, step.reduce_s, step.optimizer_s
        assert min(parts) > 0 and sum(parts) <= step.step_s
        assert sum(step.work_s.values()) == pytest.approx(step.busy_s)
        assert step.sent_bytes == 3 * (2 * 16 // 2) * 32 * 4  # each tp rank sends half the tokens


def _losses(world, overrides):
    session = cases.session(world, overrides)
    return [session.step(step, 0.01).loss for step in (1, 2, 3)]


def test_the_same_seed_gives_the_same_run_at_any_microbatch_size(pool):
    common = "model.dropout=0.3 optim=sgd"
    one = pool(1).run(
        _losses, f"{common} mesh=single schedule.microbatches=1 train.micro_batch_size=8"
    )
    many = pool(4).run(
        _losses, f"{common} mesh.pp=2 schedule.microbatches=4 train.micro_batch_size=1"
    )
    other = pool(1).run(_losses, f"{common} mesh=single schedule.microbatches=4 train.seed=1")
    assert many[0] == pytest.approx(one[0], rel=1e-6)
    assert other[0] != pytest.approx(one[0], rel=1e-4)


def _packed(world, overrides):
    """Eight sequences whose supervised counts are very uneven; the first two have none."""
    import numpy as np
    import torch

    from trainer.data.sequences import Sequences
    from trainer.nn.batch import Batch, microbatches
    from trainer.nn.weights import random_weights
    from trainer.verify.models import plain_model

    session = cases.session(world, overrides)
    model, layout = describe(session.config), session.layout
    tokens, labels = np.random.default_rng(0).integers(256, size=(2, 8, 16))
    for row, supervised in enumerate([0, 0, 1, 16, 2, 16, 9, 1]):
        labels[row, : 16 - supervised] = -100
    lengths = [[16], [3, 13], [1, 1, 14], [5, 6, 5], [15, 1], [16], [8, 8], [2, 14]]
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths])
    own = np.split(np.arange(8), layout.mesh.dp)[session.engine.place.dp]
    sequences = Sequences(tokens[own], labels[own], positions[own])
    trained = session.engine.train_batch(
        microbatches(sequences, layout.micro_batch_size, world.device), 0.0
    )

    draw, plain, loss = random_weights(model, 0), plain_model(session.config, model)[0], 0
    weights = {name: draw(p, p.shard()).requires_grad_() for name, p in model.params.items()}
    flat = [n for row in lengths for n in row]
    pieces = [torch.tensor(a).view(1, -1).split(flat, 1) for a in (tokens, labels, positions)]
    for document in zip(*pieces, strict=True):
        loss = loss + plain.losses(weights, Batch(*document)).sum() / 45
    loss.backward()
    assert trained.divisor == 45
    assert trained.loss == pytest.approx(loss.item(), rel=1e-6)
    floor = 1e-7 * trained.grad_norm
    for part in session.engine.store.fragments():
        wanted = weights[part.param.name].grad.flatten()[part.offset :][: len(part.gradient)]
        assert (part.gradient - wanted).norm() <= 1e-5 * wanted.norm() + floor, part.param.name


@pytest.mark.parametrize(
    "options",
    [
        "mesh.pp=4 schedule.microbatches=8 train.micro_batch_size=1 schedule=gpipe",
        "mesh.pp=4 schedule.microbatches=1 train.micro_batch_size=8 schedule=zb_h1",
        "mesh.pp=2 schedule.microbatches=2 schedule=zb_v model.family=gpt2 memory=recompute",
        "mesh.pp=2 schedule.microbatches=2 schedule=interleaved model.attention=unfused",
        "mesh.pp=1 schedule.microbatches=1 model.kv_heads=2",
    ],
)
def test_a_packed_batch_is_its_documents_run_one_by_one(pool, options):
    pool(4).run(_packed, f"optim.clip=0 {options}")


def _evaluated(world, overrides):
    import torch

    from trainer.data.prepare import open_held_out
    from trainer.nn.batch import microbatches
    from trainer.nn.weights import random_weights
    from trainer.training.evaluation.held_out import losses
    from trainer.verify.models import plain_model

    session = cases.session(world, overrides)
    model = describe(session.config)
    held_out = open_held_out(session.config, model.vocab)[""]
    assert held_out.epoch_length % session.layout.global_batch_size
    (batch,) = microbatches(held_out.read(0, held_out.epoch_length), 10**6, world.device)
    draw = random_weights(model, 0)
    weights = {name: draw(p, p.shard()) for name, p in model.params.items()}
    with torch.no_grad():
        loss = (
            plain_model(session.config, model)[0]
            .losses(weights, replace(batch, dropout_seed=None))
            .sum()
        )
    return losses(session.config, model, session.engine, {"": held_out})["eval/loss"], (
        loss / (batch.labels >= 0).sum()
    ).item()


@pytest.mark.parametrize("mesh", ["mesh.dp=2 schedule=zb_v", "mesh.tp=2 schedule=interleaved"])
def test_evaluation_counts_each_held_out_token_once_without_dropout(pool, tmp_path, mesh):
    (tmp_path / "held.txt").write_text("Held-out words, of which there are only so many. " * 9)
    overrides = f"mesh.pp=2 {mesh} model.dropout=0.5 data.eval_path={tmp_path / 'held.txt'}"
    for ours, plain in pool(4).run(_evaluated, overrides):
        assert ours == pytest.approx(plain, rel=1e-6)


def _step_without_synchronizing(world):
    import torch

    from trainer.engine.executor import Executor

    run = Executor.run

    def strictly(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    overrides = "mesh.pp=1 hardware.devices=1 model.hidden=128 train.precision=bf16"
    session = cases.session(world, overrides)
    session.step(1, 1e-3)  # libraries set themselves up
    with patch.object(Executor, "run", strictly):
        return session.step(2, 1e-3).loss


@pytest.mark.cuda
def test_no_action_makes_the_host_wait_for_the_gpu(pool):
    (loss,) = pool(1, "cuda").run(_step_without_synchronizing)
    assert math.isfinite(loss)
