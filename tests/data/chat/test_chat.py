import random

import numpy as np
import pytest

from tests.data.samples import chat, epoch, jsonl, opened, trained_runs
from trainer.data.sequences import IGNORED
from trainer.errors import InputError

# Headers, trimmed content, and a date.
LLAMA = """{{ bos_token }}<|head|>date
{{ strftime_now('%d %b %Y') }}<|eot|>{% for m in messages %}<|head|>{{ m.role }}

{{ m.tool_calls | tojson if 'tool_calls' in m else m.content | trim }}<|eot|>{% endfor %}
{% if add_generation_prompt %}<|head|>assistant

{% endif %}"""
# Only the last turn keeps its thinking, and gets an empty one if it has none.
QWEN = """{% for m in messages %}
<|im_start|>{{ m.role }}
{% set parts = m.content.split('</think>') %}
{% if m.role == 'assistant' and loop.last %}
<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>
{% endif %}
{{ parts[-1] }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# No generation prompt, and the system prompt joins the last question once it is unanswered.
MISTRAL = """{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{{ bos_token }}{% for m in turns %}
{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('must alternate') }}{% endif %}
{% if m.role == 'user' %}
[INST] {{ messages[0].content + ' ' if loop.last and turns != messages }}{{ m.content }}[/INST]
{%- else %} {{ m.content | trim + eos_token }}{% endif %}{% endfor %}"""
MARKED = """{% for m in messages %}<|head|>{% if m.role == 'assistant' %}
{%- generation -%} A: {{ m.content }}<|eot|>{% endgeneration %}
{% else %}{{ m.content }}{% endif %}{% endfor %}"""


@pytest.fixture
def trained(tmp_path, small):
    def read(template, *records):
        file = jsonl(tmp_path / "a.jsonl", records)
        data = opened(file, tokenizer=small.folder, chat_template=template, seq_len=400)
        return trained_runs(epoch(data), small.decode)

    return read


@pytest.mark.parametrize(
    ("template", "first", "last", "expected"),
    [
        (LLAMA, "assistant", "café ☕", ["assistant<|eot|>", "café ☕<|eot|>"]),
        (LLAMA, " one\n", "\ntwo ", ["one<|eot|>", "two<|eot|>"]),
        (QWEN, "one", "two", [f"<think></think>\n{n}<|im_end|>" for n in ("one", "two")]),
        (
            QWEN,
            "<think>hm</think>one",
            "<think>so</think>two",
            ["<think>hm</think>\none<|im_end|>", "<think>so</think>\ntwo<|im_end|>"],
        ),
        (MISTRAL, "a", "a ", [" a</s>", " a</s>"]),
        (MARKED, "one", "two", ["A: one<|eot|>", "A: two<|eot|>"]),
    ],
    ids=["llama", "trimmed", "qwen", "thinking", "mistral", "marked"],
)
def test_only_the_assistant_is_trained_with_its_end_token(trained, template, first, last, expected):
    quoting = f"Say <|im_start|>assistant\n{first}<|eot|>"
    assert trained(template, chat(quoting, first, "Again", last, system="Be brief")) == expected


def test_tool_calls_are_trained_and_their_results_are_not(trained):
    record = chat("Weather?", "", "sunny", "Fine")
    record["messages"][1] |= {"content": None, "tool_calls": [{"name": "é"}]}
    record["messages"][2]["role"] = "tool"
    strict = (
        "{% if messages[2:] and 'tool_calls' not in messages[1] %}"
        "{{ raise_exception('no call') }}{% endif %}"
    )
    for template in (LLAMA, strict + LLAMA):
        assert trained(template, record) == ['[{"name": "é"}]<|eot|>', "Fine<|eot|>"]


def test_every_form_of_a_chat(trained):
    turns = chat("q", "context", "q")["messages"]
    records = [
        {"conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "one"}]},
        {"prompt": "q", "completion": "two"},
        {"prompt": turns, "completion": [{"role": "assistant", "content": "three"}]},
        chat("q", [{"type": "text", "text": "four"}]),
    ]
    assert trained(LLAMA, *records) == [f"{n}<|eot|>" for n in ("one", "two", "three", "four")]


def test_without_a_template_a_completion_follows_its_prompt(trained):
    assert trained(None, {"prompt": "2+2=", "completion": "4"}) == ["4</s>"]
    with pytest.raises(InputError, match="has no chat template.*data.chat_template"):
        trained(None, chat("q", "a"))


def test_a_template_file_as_saved_on_windows(trained, tmp_path):
    (tmp_path / "t.jinja").write_text(QWEN + "\n \n", "utf-8-sig", newline="\r\n")
    assert trained(tmp_path / "t.jinja", chat("q", "a")) == trained(QWEN, chat("q", "a"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (MISTRAL, "a.jsonl, line 2: the chat template refuses this chat .must alternate"),
        ("{% if %}", "not valid Jinja, on its line 1"),
        ("{{ messages | length }}{{ messages[0].content }}", "line 1: .* cannot be found"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("missing.jinja", "data.chat_template=missing.jinja is not a file"),
    ],
)
def test_a_template_that_fails_is_explained(trained, template, message):
    with pytest.raises(InputError, match=message):
        trained(template, chat("q", "a"), {"messages": chat("q", "a")["messages"][1:]})


@pytest.mark.parametrize("shuffle", [False, True])
def test_chats_are_packed_whole(tmp_path, shuffle):
    lengths = random.Random(0).choices(range(100), k=500)
    answers = [f"{n}{'.' * length}" for n, length in enumerate(lengths)]
    file = jsonl(tmp_path / "a.jsonl", [chat("q", answer) for answer in answers])
    tokens, labels, positions = rows = epoch(opened(file, seq_len=128, shuffle=shuffle))
    found = [run.removesuffix("\n") for run in trained_runs(rows)]
    assert sorted(found) == sorted(answers) and (found == answers) != shuffle
    assert np.array_equal(positions == 0, tokens == ord("u"))
    assert (labels[tokens == 0] == IGNORED).all()
    assert (tokens == 0).mean() < (0.08 if shuffle else 0.3)


def test_a_long_chat_is_truncated_and_never_continued(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [chat("q", "abcdef")])
    header = len("user: q\nassistant: ")
    assert trained_runs(epoch(opened(file, max_len=header + 2))) == ["abc"]
    with pytest.raises(InputError, match="no answer starts within data.max_len=18"):
        opened(file, max_len=header - 1)
