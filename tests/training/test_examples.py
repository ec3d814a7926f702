"""Training on chats, whose steps differ in their tokens and in their number of microbatches."""

import json
import random
from pathlib import Path

import pytest

from tests.training.runs import column, summary
from tests.training.test_evaluation import evaluate  # noqa: F401
from tests.training.test_rebalance import checked_recuts
from trainer.config import stored
from trainer.data.prepare import open_data

# It drops the reasoning of earlier turns, so each turn is a document.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHATS = (
    "data.path=chats.jsonl data.eval_path=held_out.jsonl data.chat_template=chat.jinja "
    "data.seq_len=128 data.max_len=512 train.global_batch_size=6"
)
PIPELINE = "mesh.pp=2 schedule=zb_h1 train.micro_batch_tokens=384"
SHAPE = "train.epochs=1 train.batch_ramp=[[2,3]] train.noise_scale_every=1"


def write_chats(name, count):
    rng = random.Random(name)

    def text(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, most))).strip() or "a"

    def chat():
        messages = [{"role": "system", "content": "Answer as the harbour master would."}]
        for _ in range(rng.choice([1, 1, 2, 4])):
            messages.append({"role": "user", "content": text(12)})
            messages.append({"role": "assistant", "reasoning_content": text(9), "content": text(6)})
        return json.dumps({"messages": messages})

    Path(name).write_text("\n".join(chat() for _ in range(count)))


@pytest.fixture
def chats(run):
    Path("chat.jinja").write_text(TEMPLATE)
    write_chats("chats.jsonl", 26)
    write_chats("held_out.jsonl", 7)
    return lambda overrides, *mishap: run(f"{CHATS} {overrides}", *mishap)


def test_a_run_counts_its_tokens_and_no_layout_changes_what_it_learns(chats):
    chats(f"{SHAPE} schedule.share_prefixes=false run.dir=alone")
    data = open_data(stored.load(Path("alone/resolved.yaml")), 256)[0]
    edges = [0, 3, *range(6, data.epoch_length, 6), data.epoch_length]
    assert edges[-1] - edges[-2] < 6  # the last step is short
    steps = [data.read_examples(a, b - a) for a, b in zip(edges, edges[1:], strict=False)]
    documents = [[d for some in step for e in some for d in e.documents()] for step in steps]
    sizes = [sum(example.size for example in some) for step in steps for some in step]
    assert min(sizes) < 128 < max(sizes)

    for name, layout in (("pipeline", PIPELINE), ("replicas", "mesh.dp=2 schedule.microbatches=2")):
        chats(f"{SHAPE} {layout} run.dir={name}")
        for metric in ("train/loss", "train/grad_norm", "eval/loss", "train/critical_batch_size"):
            ours, alone = ([x or 0 for x in column(metric, each)] for each in (name, "alone"))
            assert ours == pytest.approx(alone, rel=1e-4)
        tokens = column("train/document_tokens", name)
        assert tokens == [sum(len(d.tokens) - 1 for d in step) for step in documents]
        trained = [sum(d.trained[1:].sum() for d in step) for step in documents]
        assert column("train/trained_tokens", name) == trained
        assert sum(column("train/computed_tokens", name)) < 0.9 * sum(tokens)
        timed = zip(column("train/tokens_per_s", name), column("train/step_s", name), strict=True)
        assert [round(speed * step_s) for speed, step_s in timed] == tokens
        assert summary(name)["train/tokens"] == sum(n if n > 129 else 128 for n in sizes)
    assert any(column("train/critical_batch_size", "alone"))
    assert sum(column("train/computed_tokens", "alone")) >= sum(tokens)
    assert len(set(column("pipeline/microbatches", "pipeline"))) > 1
    assert set(column("pipeline/microbatches", "replicas")[2:]) == {2}


def test_a_resume_and_a_recut_in_a_ramp_keep_the_bits(chats):
    job = f"{PIPELINE} train.batch_ramp=[[3,3]] optim.decay_steps=5 partition=manual"
    chats(f"{job} partition.cuts=[1] train.steps=5 run.dir=whole")
    for steps in (2, 5):
        chats(f"{job} partition.cuts=[1] train.steps={steps} run.dir=resumed")
    assert summary("resumed")["starts"] == [1, 3]
    assert column("train/loss", "resumed") == column("train/loss", "whole")
    cuts = "partition.cuts=[1] partition.rebalance=true train.steps=5"
    chats(f"{job} {cuts}", checked_recuts, {2: [1.5]})
    assert column("pipeline/recuts") == [0, 0, 1, 1, 1]
    assert column("train/loss") == pytest.approx(column("train/loss", "whole"), abs=1e-5)


def test_chats_and_text_can_be_held_out_of_each_other(chats, evaluate):  # noqa: F811
    Path("notes.txt").write_text("The ferry leaves at noon, and returns at six. " * 40)
    sets = "data.eval_path={chats:held_out.jsonl,text:notes.txt} optim.lr=0 train.steps=1"
    chats(f"{sets} {PIPELINE}")
    chats(f"{sets} mesh.pp=2 data.path=notes.txt run.dir=text")
    found = evaluate("run mesh.pp=2")
    for name in ("eval/chats/loss", "eval/text/loss"):
        assert summary("text")[name] == pytest.approx(summary()[name], abs=1e-5)
        assert found[name] == pytest.approx(summary()[name], abs=1e-5)
    assert column("train/computed_tokens", "text") == [6 * 128]
    assert 0 < column("train/trained_tokens", "text")[0] <= 6 * 128
