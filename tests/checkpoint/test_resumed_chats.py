"""A run on chats of many lengths, in a mixture with text, stopped and resumed."""

import json

from tests.data.samples import jsonl
from tests.data.test_examples import FORGETFUL, thinking


def test_it_has_the_bits_and_the_tokens_of_a_run_that_never_stopped(train, tmp_path):
    chats = jsonl(tmp_path / "a.jsonl", [thinking(turns) for turns in (1, 5, 2, 1, 4, 3, 1)])
    text = jsonl(tmp_path / "t.jsonl", [{"text": "low tide " * n} for n in (2, 9, 5)])
    (tmp_path / "template.jinja").write_text(FORGETFUL)
    overrides = (
        f"data.path=[{{path:{chats},weight:3}},{{path:{text},weight:1}}] data.seq_len=32 "
        f"data.max_len=auto data.chat_template={tmp_path / 'template.jinja'} mesh=single "
        "model.layers=2 train.global_batch_size=3 optim.lr_decay=constant"
    ).split()
    whole = train(tmp_path / "whole", *overrides, "train.tokens=700")
    train(tmp_path / "resumed", *overrides, "train.steps=2")
    assert train(tmp_path / "resumed", *overrides, "train.tokens=700") == whole

    last = f"checkpoints/step-{len(whole)}"
    one, other = (tmp_path / run / last for run in ("whole", "resumed"))
    weights = "rank-00000.safetensors"
    assert (one / weights).read_bytes() == (other / weights).read_bytes()
    tokens = json.loads((other / "manifest.json").read_text())["position"]["tokens"]
    assert len(whole) * 3 * 32 < 700 <= tokens  # long chats count for more than data.seq_len
