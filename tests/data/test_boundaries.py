"""Where documents end, and whether the data teaches the model to end a turn."""

import numpy as np
import pytest

from tests.data.samples import jsonl, opened
from trainer.data import examples

TURNS = "{% for m in messages %}<|head|>{{ m.content }}END{% endfor %}"
RENDERED = "<|head|>Which pier?</s><|head|>Pier five.</s>"


def texts(path, small, **data):
    sequences = opened(path, tokenizer=small.folder, seq_len=400, **data).read(0, 1)
    tokens = np.trim_zeros(sequences.tokens[0], "b")
    starts = np.flatnonzero(sequences.positions[0, : len(tokens)] == 0)
    return [small.decode(document.tolist()) for document in np.split(tokens, starts[1:])]


@pytest.mark.parametrize(
    "keys", [{}, {"chat_template": TURNS.replace("END", "</s>")}, {"eos_id": 1}]
)
def test_a_record_is_one_document(write, small, keys):
    file = write({"text": RENDERED}, {"text": "one</s>two"})
    assert texts(file, small, **keys) == [f"<s>{RENDERED}", "<s>one</s>two</s>"]


@pytest.mark.parametrize("end", ["</s>", "{{ eos_token }}", "{{ '</' + 's>' }}"])
def test_a_token_that_the_template_writes_does_not_divide_a_text_file(tmp_path, small, end):
    (file := tmp_path / "a.txt").write_text(RENDERED)
    template = TURNS.replace("END", end)
    assert texts(file, small, chat_template=template) == [f"<s>{RENDERED}\n</s>"]
    assert len(texts(file, small, chat_template=template, eos_id=1)) == 3


@pytest.mark.parametrize("block", [1 << 16, 12])
def test_another_end_token_divides_a_text_file_and_no_record(tmp_path, small, monkeypatch, block):
    monkeypatch.setattr(examples, "BLOCK", block)
    (tmp_path / "a.txt").write_text("########</s>a b c d e f g</s>h")
    jsonl(tmp_path / "b.jsonl", [{"text": "i</s>j"}])
    assert texts(tmp_path, small, chat_template=TURNS.replace("END", "<|eot|>")) == [
        "<s>########</s>",
        "a b c d e f g</s>",
        "h\n</s>",
        "<s>i</s>j</s>",
    ]


@pytest.mark.parametrize(
    ("record", "has_chats"),
    [
        ({"text": "<|head|>q<|eot|><|head|>a<|eot|>"}, True),
        ({"text": "No turns."}, False),
        ({"input_ids": [3, 40, 2], "labels": [-100, 40, 2]}, True),
        ({"input_ids": [3, 2, 40], "labels": [-100, -100, 40]}, False),
    ],
)
def test_data_that_trains_the_end_of_a_turn_counts_as_chats(tmp_path, small, record, has_chats):
    file = jsonl(tmp_path / "a.jsonl", [record])
    data = opened(file, tokenizer=small.folder, chat_template=TURNS.replace("END", "<|eot|>"))
    assert data.has_chats is has_chats
