"""A run on chats that another tool rendered or tokenized gives a model that ends its turn."""

import pytest
from transformers import AutoTokenizer

from tests.checkpoint.references import load, save_tiny
from tests.data.samples import SPECIALS, jsonl, write_tokenizer
from trainer.export.command import export

TEMPLATE = "{% for m in messages %}<|head|>{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
QUESTION = "<|head|>user:Tide?<|eot|><|head|>assistant:"
ANSWER = "High.<|eot|>"


@pytest.mark.parametrize("form", ["text", "input_ids"])
def test_the_export_gives_the_answer_and_stops(train, tmp_path, form):
    end = SPECIALS.index("</s>")
    source = save_tiny("llama", tmp_path / "source", vocab_size=400, eos_token_id=end)
    backend = write_tokenizer(source)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    asked = len(backend.encode(QUESTION).ids)
    ids = backend.encode(QUESTION + ANSWER).ids
    record = {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}
    if form == "text":
        record = {"text": QUESTION + ANSWER}
    data = jsonl(tmp_path / "chats.jsonl", [record])
    keys = ["data.seq_len=32", "train.global_batch_size=2", "optim.lr=0.02", "train.steps=30"]
    train(tmp_path / "run", f"model.pretrained={source}", f"data.path={data}", *keys)
    export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer(QUESTION, return_tensors="pt")
    tokens = load(tmp_path / "out").generate(**prompt, max_new_tokens=20)[0]
    assert tokenizer.decode(tokens[asked:]) == ANSWER
