"""Training on text whose rows are sliced."""

from pathlib import Path

import pytest

from tests.training.runs import column, summary
from tests.training.test_examples import TEMPLATE, write_chats
from tests.training.test_rebalance import checked_recuts

TEXT = (
    "data.path=notes.jsonl data.eval_path={chats:held_out.jsonl,text:notes.jsonl} "
    "data.chat_template=chat.jinja data.seq_len=64 data.max_len=512 train.global_batch_size=4 "
    "train.micro_batch_size=1 schedule.microbatches=auto mesh.pp=2"
)
SLICED = "train.micro_batch_tokens=16"


@pytest.fixture
def text(run):
    """Its documents are shorter and longer than a slice, and its last row is padded."""
    Path("chat.jinja").write_text(TEMPLATE)
    write_chats("held_out.jsonl", 3)
    lines = (f'{{"text": "{"The ferry leaves. " * (n % 5)}{n}"}}\n' for n in range(24))
    Path("notes.jsonl").write_text("".join(lines))
    return lambda overrides, *mishap: run(f"{TEXT} {overrides}", *mishap)


def test_slices_change_nothing_that_a_run_learns_or_counts(text):
    mixture = "model.family=mixtral model.experts=4 model.experts_per_token=2 model.router_loss=0.5"
    job = f"{mixture} train.epochs=1 train.batch_ramp=[[2,2]] train.noise_scale_every=1"
    text(f"{job} run.dir=whole")
    text(f"{job} {SLICED}")
    trained = column("train/trained_tokens")
    assert trained[-1] < trained[-2] - 64  # the last step has empty rows
    assert column("pipeline/microbatches") == [
        4 * n for n in column("pipeline/microbatches", "whole")
    ]
    names = "loss", "router_loss", "grad_norm", "critical_batch_size", "document_tokens"
    for metric in (*(f"train/{name}" for name in names), "eval/chats/loss", "eval/text/loss"):
        ours, whole = ([x or 0 for x in column(metric, each)] for each in ("run", "whole"))
        assert any(whole) and ours == pytest.approx(whole, rel=1e-4), metric


def test_a_resume_keeps_the_bits_of_slices_and_a_recut_their_losses(text):
    job = f"{SLICED} schedule=zb_h1 optim.decay_steps=3 partition=manual partition.cuts=[1]"
    text(f"{job} train.steps=3 run.dir=whole")
    for steps in (1, 3):
        text(f"{job} train.steps={steps} run.dir=resumed")
    assert summary("resumed")["starts"] == [1, 2]
    assert column("train/loss", "resumed") == column("train/loss", "whole")
    text(f"{job} partition.rebalance=true train.steps=3", checked_recuts, {1: [1.5]})
    assert column("pipeline/recuts") == [0, 1, 1]
    assert column("train/loss") == pytest.approx(column("train/loss", "whole"), abs=1e-5)


def test_slices_are_profiled_and_their_measured_times_plan_another_run(text):
    text(f"{SLICED} partition=profile train.steps=5")
    assert summary()["measured"]["micro_batch_size"] == 1 / 4
    text(f"{SLICED} partition=profile partition.from_run=run train.steps=1 run.dir=again")
    assert column("pipeline/microbatches", "again") == [16]
