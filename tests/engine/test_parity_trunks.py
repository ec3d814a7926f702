"""Microbatches that read each other's keys give the mathematics of whole documents run alone."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from tests.engine import test_parity_trees as trees
from tests.engine.test_parity_trees import LIBRARY, ROUTED
from tests.schedule.leads import with_lead
from trainer.nn.lending import Loan
from trainer.schedule.actions import Lead
from trainer.training.session import Session
from trainer.verify.run import compare

TOKENS = 8  # in a microbatch. The records' prompts have 14 and 24
OPEN_TRUNKS = 5
SLICES = 24, 16, 16, 8
WHOLE = "schedule.microbatches=4 train.global_batch_size=2"  # which is then cut finer


def finely_cut(layout):
    """Cut finer than the planner would, whatever it has chosen."""
    if layout.batching is None:
        count = layout.global_batch_size // layout.mesh.dp * len(SLICES)
        sliced = with_lead(layout.with_microbatches(count), Lead(len(SLICES) - 1))
        return replace(sliced, slices=SLICES, micro_batch_size=1)
    batching = replace(
        layout.batching,
        max_tokens=TOKENS,
        length_multiple=4,
        min_shared=2,
        open_trunks=OPEN_TRUNKS,
        slices=True,
        lockstep=layout.mesh.ep > 1,
    )
    return replace(with_lead(layout, Lead(OPEN_TRUNKS)), batching=batching)


def differing(world, overrides):
    """Return the quantities that differ, and the most trunks that a microbatch has read."""
    config, model, layout, _ = trees.planned(world, overrides)
    assert model.can_lend, model.why_no_trunks
    read = [0]
    step = Session.step

    def watched(session, number, lr):
        batches = session.batches(number, (number - 1) * layout.global_batch_size)
        read.extend(sum(bool(each.nodes) for each in batch.tree.ancestors) for batch in batches)
        return step(session, number, lr)

    with patch.object(Session, "step", watched):
        found = compare(config, model, finely_cut(layout), world)
    return {c.quantity for c in found if not c.matches}, max(world.all_gather(max(read)))


# The oracle of a `transformers` model is that library itself.
LAYOUTS = [
    (2, "llama", f"{LIBRARY} mesh.pp=2 schedule=1f1b"),
    (2, "mistral", f"{LIBRARY} mesh.pp=2 schedule=zb_h1 memory=recompute lora.rank=2"),
    (4, "qwen3_moe", f"{LIBRARY} {ROUTED} mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=gpipe"),
    (2, "qwen3_moe", f"{LIBRARY} {ROUTED} mesh.pp=2 schedule=zb_v memory=recompute"),
    (4, "llama", "mesh.pp=2 mesh.tp=2 schedule=zb_v memory=selective"),
    (4, "mistral", "mesh.pp=2 mesh.cp=2 schedule=interleaved schedule.chunks=2"),
    (4, "qwen3_moe", f"{ROUTED} mesh.pp=1 mesh.tp=2 mesh.dp=2 mesh.ep=2 memory=recompute"),
    (4, "qwen3_moe", f"{ROUTED} mesh.pp=2 mesh.cp=2 schedule=v_half train.precision=bf16"),
    (2, "mistral", "mesh.pp=1 mesh.dp=2 model.attention=unfused memory=selective lora.rank=2"),
    (2, "qwen3_5_text", "mesh.pp=2 schedule=1f1b"),
    (2, "qwen3_5_text", "mesh.pp=2 schedule=zb_v memory=recompute lora.rank=2"),
    (2, "qwen3_5_text", "mesh.pp=2 schedule=interleaved schedule.chunks=2 train.precision=bf16"),
    (2, "gpt_oss", "mesh.pp=2 schedule=zb_h1"),
    (4, "gpt_oss", f"{ROUTED} mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=gpipe memory=recompute"),
    (2, "gpt_oss", "mesh.pp=2 schedule=v_half"),
]


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_random_trees_in_microbatches_shorter_than_their_prompts(pool, models, tmp_path, seed):
    ranks, kind, overrides = LAYOUTS[seed]
    job = trees.job_on_trees(models, tmp_path, 30 + seed, kind, f"{WHOLE} {overrides}")
    wrong, trunks = pool(ranks).run(differing, job)[0]
    assert not wrong and trunks >= 3


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss"])
def test_recurrences_and_sinks_on_a_gpu(pool, models, tmp_path, kind):
    """Where flash-linear-attention is installed, this runs it."""
    job = trees.job_on_trees(models, tmp_path, 40, kind, f"{WHOLE} mesh.pp=1 train.precision=bf16")
    wrong, trunks = pool(1, "cuda").run(differing, job)[0]
    assert not wrong and trunks >= 3


def rows_job(models, folder, kind, overrides):
    """Token 0 ends a document. Some span several slices, and some slices hold several."""
    rng = np.random.default_rng(0)
    documents = [np.append(rng.integers(1, 64, n), 0) for n in rng.choice([3, 11, 70], 40)]
    np.save(folder / "rows.npy", np.concatenate(documents).astype(np.uint16))
    data = f"data.path={folder / 'rows.npy'} data.eos_id=0"
    batch = "train.global_batch_size=2 train.micro_batch_size=1"
    return f"{trees.JOB} {data} {batch} model.pretrained={models / kind} {overrides}"


ROW_LAYOUTS = [
    (2, "llama", f"{LIBRARY} mesh.pp=2 schedule=zb_h1"),
    (4, "qwen3_moe", f"{ROUTED} mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=1f1b memory=recompute"),
    (4, "mistral", "mesh.pp=1 mesh.tp=2 mesh.cp=2 lora.rank=2"),
    (2, "gpt2", "mesh.pp=2 schedule=interleaved schedule.chunks=2 model.dropout=0.2"),
    (2, "qwen3_5_text", "mesh.pp=2 schedule=zb_h1"),
]


@pytest.mark.parametrize(("ranks", "kind", "overrides"), ROW_LAYOUTS)
def test_sliced_rows(pool, models, tmp_path, ranks, kind, overrides):
    wrong, trunks = pool(ranks).run(differing, rows_job(models, tmp_path, kind, overrides))[0]
    assert not wrong and trunks >= 2


def test_a_sliced_document_keeps_its_dropout_masks(pool, models, tmp_path):
    job = trees.job_on_trees(models, tmp_path, 0, "gpt2", f"{WHOLE} mesh.pp=2 model.dropout=0.2")
    wrong, trunks = pool(2).run(differing, job)[0]
    assert not wrong and trunks >= 3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_native_model_has_the_gradients_of_transformers(pool, models, tmp_path, kind):
    job = trees.job_on_trees(
        models, tmp_path, 21, kind, f"{WHOLE} mesh.pp=1 optim=sgd optim.clip=0"
    )
    assert pool(1).run(trees.against_transformers, job, finely_cut)[0] < 1e-5


def _without_given_gradients(world, overrides):
    with patch.object(Loan, "add_gradients"):
        return differing(world, overrides)[0]


def test_a_trunk_that_misses_its_descendants_gradients_is_caught(pool, models, tmp_path):
    job = trees.job_on_trees(models, tmp_path, 0, "llama", f"{WHOLE} mesh.pp=1")
    assert "gradients" in pool(1).run(_without_given_gradients, job)[0]


def _evaluated(world, overrides):
    """Return the loss of whole and of cut microbatches, and the loans that outlive a pass."""
    config, model, layout, _ = trees.planned(world, overrides)
    loans = []
    opened = Loan.__init__

    def watched(loan, *args):
        loans.append(loan)
        opened(loan, *args)

    losses = []
    with patch.object(Loan, "__init__", watched):
        for each in layout, finely_cut(layout):
            session = Session(config, model, each, world)
            losses.append(session.engine.eval_batch(session.batches(1, 0)))
        session.step(1, 0.0)
    assert loans
    return *losses, sum(loan.tensors is not None for loan in loans)


def test_evaluation_borrows_too_and_no_loan_outlives_its_pass(pool, models, tmp_path):
    job = trees.job_on_trees(
        models, tmp_path, 1, "qwen3_moe", f"{WHOLE} {ROUTED} mesh.pp=2 schedule=zb_v"
    )
    for whole, cut, left in pool(2).run(_evaluated, job):
        assert cut.means() == pytest.approx(whole.means(), rel=1e-6) and not left
