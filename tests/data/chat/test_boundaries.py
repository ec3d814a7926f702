"""Where documents end, and whether the data teaches the model to end a turn."""

import numpy as np
import pytest

from tests.data.samples import epoch, jsonl, opened, trained_runs
from trainer.data.records import examples
from trainer.errors import InputError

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


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (CHATML, "<|im_start|>user\n{}?<|im_end|>\n<|im_start|>assistant\n{}.<|im_end|></s>"),
        (INST, "[INST] {}? [/INST] {}.</s>"),
    ],
)
def test_no_rendered_chat_is_cut_at_the_edge_of_a_sequence(tmp_path, small, template, form):
    def runs(records, **keys):
        file = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in records])
        data = opened(file, tokenizer=small.folder, chat_template=template, **keys)
        return trained_runs(epoch(data), small.decode)

    chats = [form.format(f"Pier {n}", "Yes " * n) for n in range(7)]
    assert runs([*chats, " "]) == chats
    assert runs(chats, format="text") != chats
    # One plain text makes the source a corpus, of which nothing is truncated.
    story = "The tide came in. " * 40
    assert "".join(runs([*chats, story])).endswith(f"{story}</s>")
    assert "".join(runs([f"{story}</s>{story}"])) == f"{story}</s>{story}</s>"


def test_empty_answers_are_not_blamed_on_a_rejected_one(tmp_path):
    records = [{"prompt": "Tide?", "completion": "", "label": label} for label in (True, False)]
    with pytest.raises(InputError, match=r"(?s)dropped 1 record.*no record has .* a completion"):
        opened(jsonl(tmp_path / "a.jsonl", records))
