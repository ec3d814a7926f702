"""Counted bytes: what ranks hold, against the plan and against each other."""

from contextlib import closing
from statistics import mean

import pytest

from tests import cases
from tests.pool import Ranks
from tests.resident import status_bytes

SHAPE = "model.layers=4 model.hidden=64 data.seq_len=128 model.kv_heads=4 data.document_mask=false"
SLICED = "train.micro_batch_size=1 train.micro_batch_tokens=48 schedule.open_trunks=3"


def _bytes(world, overrides):
    from trainer.engine.memory import distinct_bytes
    from trainer.training.session import Session

    config, model, plan = cases.planned(world, overrides)
    session = Session(config, model, plan.layout, world)
    engine, peak = session.engine, session.step(1, 0.01).timings.totals.peak_bytes
    moments = [
        v
        for part in engine.store.fragments()
        for name, v in part.values.items()
        if name != "weight"
    ]
    return {
        "weights": distinct_bytes(engine.module.parameters()),
        "optimizer": sum(values.nbytes for values in moments),
        "activations": peak - engine.memory.resident_bytes,
        "peak": peak,
        "planned activations": plan.stages[engine.place.stage].activations_gib * 2**30,
        "planned": plan.stages[engine.place.stage].memory_gib * 2**30,
    }


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, "mesh.pp=2 schedule=gpipe"),
        (2, "mesh.pp=2 memory=recompute schedule.microbatches=8"),
        (2, "mesh.pp=2 memory=selective schedule=zb_h1 schedule.microbatches=4"),
        (2, "mesh.pp=2 schedule=zb_v model.vocab=8192 model.tie_embeddings=true"),
        (2, "mesh.pp=2 schedule=zb_v memory=recompute schedule.microbatches=6"),
        (2, "mesh.pp=2 schedule=interleaved model.family=gpt2 model.dropout=0.1"),
        (2, "mesh.pp=2 model.attention=unfused"),
        (2, "mesh.pp=2 model.family=qwen3 train.precision=bf16"),
        (2, "mesh.pp=2 lora.rank=4"),
        (2, f"mesh.pp=2 schedule=zb_v {SLICED}"),
        (2, f"mesh.pp=2 memory=recompute {SLICED}"),
        (2, f"mesh.pp=2 schedule=interleaved {SLICED}"),
        (4, "mesh.pp=2 mesh.tp=2 mesh.sequence_parallel=false"),
        (8, "mesh.pp=2 mesh.tp=2 mesh.dp=2 schedule=zb_h1"),
        (8, "mesh.pp=2 mesh.tp=2 mesh.dp=2 train.precision=bf16"),
    ],
)
def test_each_rank_holds_what_was_planned(pool, size, options):
    ranks = pool(size).run(_bytes, f"{SHAPE} {options}")
    assert [rank["peak"] / rank["planned"] for rank in ranks] == pytest.approx([1] * size, abs=0.1)


def test_unfused_slices_are_planned_with_the_scores_of_the_last(pool):
    """The scores of four equal slices are 10/16 of that, so the plan is a bound and no estimate."""
    job = f"{SHAPE} mesh.pp=2 schedule=interleaved model.attention=unfused {SLICED}"
    for rank in pool(2).run(_bytes, job):
        assert 10 / 16 < rank["activations"] / rank["planned activations"] <= 1


def _growth_over_state(world, overrides):
    before = status_bytes("VmRSS")
    engine = cases.session(world, overrides).engine
    return (status_bytes("VmHWM") - before) / engine.memory.resident_bytes


def test_a_starting_rank_holds_no_second_copy_of_its_weights():
    """That copy would add a quarter to the state. Only a new process shows its own peak."""
    job = "mesh=single partition=analytic model.layers=6 model.hidden=1024 model.mlp=2048"
    with closing(Ranks(1)) as ranks:
        (growth,) = ranks.run(_growth_over_state, f"{job} data.seq_len=16")
    assert 1 <= growth < 1.17


def test_the_mesh_divides_weights_state_and_stash(pool):
    common = f"{SHAPE} schedule=gpipe schedule.microbatches=8 memory.zero=1"
    (alone,) = pool(1).run(_bytes, f"{common} mesh=single")
    ranks = pool(8).run(_bytes, f"{common} mesh.pp=2 mesh.tp=2 mesh.dp=2")
    for what, parts in (("weights", 4), ("optimizer", 8), ("activations", 4)):
        assert mean(rank[what] for rank in ranks) * parts == pytest.approx(alone[what], rel=0.1)


def test_memory_is_flat_in_the_microbatch_count_under_1f1b(pool):
    few, many = (
        pool(2).run(_bytes, f"{SHAPE} mesh.pp=2 schedule.microbatches={n}") for n in (8, 40)
    )
    assert [rank["peak"] for rank in many] == pytest.approx([r["peak"] for r in few], rel=0.01)


def test_slices_halve_the_first_stages_activations_as_planned(pool):
    job = f"{SHAPE} data.seq_len=512 mesh.pp=4 schedule.microbatches=8 train.micro_batch_size=1"
    slices = "train.micro_batch_tokens=128 schedule.open_trunks=7"
    whole, sliced = (pool(4).run(_bytes, f"{job} {more}")[0] for more in ("", slices))
    assert sliced["activations"] < whole["activations"] / 2
    assert 1 <= sliced["planned activations"] / sliced["activations"] < 1.1


def _example(world, memory):
    from unittest.mock import patch

    with patch.multiple(cases, SMALL="experiment=pp4_32layers", BATCH="partition=analytic"):
        return _bytes(world, f"memory={memory}")


def test_the_32_layer_example_is_quartered_and_recomputation_halves_its_activations(pool):
    plain, recomputing = (pool(4).run(_example, memory) for memory in ("none", "recompute"))
    for what in ("weights", "optimizer"):
        total = sum(rank[what] for rank in plain)
        assert [rank[what] / total for rank in plain] == pytest.approx([0.25] * 4, abs=0.03)
    for before, after in zip(plain, recomputing, strict=True):
        assert after["activations"] < before["activations"] / 2


def _alive(world, overrides):
    import gc

    import torch

    from trainer.engine.memory import distinct_bytes

    def alive():
        gc.collect()
        return distinct_bytes(t for t in gc.get_objects() if isinstance(t, torch.Tensor))

    before, session = alive(), cases.session(world, overrides)
    session.step(1, 0.01)
    return (alive() - before) / session.engine.memory.resident_bytes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_meter_counts_all_that_stays_alive(pool, precision):
    shares = pool(2).run(_alive, f"{SHAPE} mesh.pp=2 train.precision={precision}")
    assert shares == pytest.approx([1, 1], abs=0.02)


def _evaluating(world, overrides):
    from trainer.engine.engine import Engine
    from trainer.engine.memory import distinct_bytes

    config, model, plan = cases.planned(world, overrides)
    session = cases.session(world, overrides)
    engine, batches = Engine(config, model, plan.layout, world, trains=False), session.batches(1, 0)
    assert engine.eval_batch(batches) == session.engine.eval_batch(batches)
    return engine.memory.resident_bytes / distinct_bytes(session.engine.module.parameters())


def test_an_engine_that_only_evaluates_holds_the_weights_alone(pool):
    shares = pool(2).run(_evaluating, "mesh.pp=2 model.tie_embeddings=true train.precision=bf16")
    assert shares == pytest.approx([1, 1], abs=0.01)
