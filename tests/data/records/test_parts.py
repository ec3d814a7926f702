"""A message's parts, as each vendor writes them, are honoured or refused."""

import json

import pytest

from tests.data.samples import chat, documents, epoch, jsonl, opened, trained_runs
from trainer.errors import InputError

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.parameters.type }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}{{ m.name or '' }}]"
    "{% if m.reasoning_content %}<{{ m.reasoning_content }}>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %};{% endfor %}"
)


def text(said, **flags):
    return {"type": "text", "text": said, **flags}


def targets(file, template=TEMPLATE):
    return trained_runs(epoch(opened(file, chat_template=template, seq_len=400)))


@pytest.mark.parametrize(("flag", "no", "yes"), [("train", False, True), ("weight", 0, 1)])
def test_a_flagged_part_is_context(write, flag, no, yes):
    parts = [text("Pier 2. ", **{flag: no}), text("Sorry, pier 5.", **{flag: yes})]
    file = write(chat([text("Where?")], parts))
    assert documents(file, chat_template=TEMPLATE) == [
        "[user]Where?;[assistant]Pier 2. Sorry, pier 5.;"
    ]
    assert targets(file) == ["Sorry, pier 5.;"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, ["a", "a", ";"]),
        (TEMPLATE.replace("m.content", "m.content | trim"), ["a", "a", ";"]),
        (
            "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' %}{{ m.content }}"
            "{% else %}{% generation %}{{ m.content }}!{% endgeneration %}{% endif %}{% endfor %}",
            ["a", "a", "!"],
        ),
    ],
    ids=["verbatim", "trimming", "tagged"],
)
def test_parts_are_found_by_their_place_and_not_by_their_words(tmp_path, template, expected):
    parts = [text(" a", train=False), "a", text("a", mask=True), "a", text("a\n", loss=0)]
    assert targets(jsonl(tmp_path / "a.jsonl", [chat("a", parts)]), template) == expected


def test_a_token_that_starts_a_trained_part_is_trained(tmp_path, small):
    file = jsonl(tmp_path / "a.jsonl", [chat("q", [text("not this ", train=False), "the target"])])
    data = opened(file, tokenizer=small.folder, chat_template=TEMPLATE)
    assert trained_runs(epoch(data), small.decode) == [" the target;</s>"]


def test_a_turn_of_only_flagged_parts_is_context_with_its_end(tmp_path):
    record = chat("q", [text("no", train=False)], [text("q", train=True), "?"], "yes")
    assert targets(jsonl(tmp_path / "a.jsonl", [record])) == ["q", "yes;"]


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "reasoning", "text": "Tide turns"},
        {"type": "thinking", "thinking": "Tide turns", "signature": "x"},
        {"text": "Tide turns", "thought": True},
        {"reasoningContent": {"reasoningText": {"text": "Tide turns"}}},
    ],
)
def test_reasoning_goes_where_the_template_puts_it(tmp_path, thought):
    file = jsonl(tmp_path / "a.jsonl", [chat("q", [thought, text("Wait.")])])
    assert targets(file) == ["<Tide turns>Wait.;"]
    assert targets(file, TEMPLATE.replace("reasoning_content", "thinking")) == targets(file)
    assert targets(file, None) == ["Wait.\n"]
    jsonl(file, [chat("q", [thought | {"train": False}, text("Wait.")])])
    assert targets(file) == ["<", ">Wait.;"]


USE = {"type": "tool_use", "id": "c1", "name": "depth", "input": {"bay": "Sand"}}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat([{"type": "image_url", "image_url": {"url": "x"}}], "a"), "holds an image"),
        (chat([{"type": "image", "text": "a buoy"}], "a"), "holds an image"),
        (chat([{"inlineData": {"data": "AAAA"}}], "a"), "holds an image"),
        (chat([{"type": "tool_result", "content": [{"type": "image"}]}], "a"), "holds an image"),
        (chat("q", [{"type": "citation", "text": "p. 4"}]), "is not readable text"),
        (chat("q", [{"type": "redacted_thinking", "data": "x"}]), "is not readable text"),
        (chat("q", [7]), "is not readable text"),
        (chat("q", [text("a", weight=0.5)]), "'weight' holds 0.5"),
        (chat("q", [text("a"), USE | {"train": False}]), "a tool call is marked"),
        (chat([USE], "a"), "not the assistant's"),
        (
            {"messages": [{"role": "assistant", "train": 0, "content": [text("a", train=1)]}]},
            "Remove the turn's flag",
        ),
    ],
)
def test_a_part_that_cannot_be_honoured_is_refused(tmp_path, record, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        opened(jsonl(tmp_path / "a.jsonl", [record]))


def test_flags_are_refused_where_the_template_loses_their_place(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [chat("q", [text("x|y ", train=False), "z"])])
    with pytest.raises(InputError, match="Flag whole turns"):
        targets(file, TEMPLATE.replace("m.content", "m.content.split('|')[-1]"))


def turns(key, assistant, question, call, result, answer):
    roles = ("user", assistant) * 2
    said = (question, call, result, answer)
    return [{"role": role, key: parts} for role, parts in zip(roles, said, strict=True)]


VENDORS = {
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Use metres."}]},
        "tools": [{"functionDeclarations": [{"name": "depth", "parameters": {"type": "OBJECT"}}]}],
        "contents": turns(
            "parts",
            "model",
            [{"text": "How deep?"}],
            [{"text": "Sounding."}, {"functionCall": {"name": "depth", "args": {"bay": "Sand"}}}],
            [{"functionResponse": {"name": "depth", "response": {"m": 9}}}],
            [{"text": "Nine."}],
        ),
    },
    "bedrock": {
        "system": [{"text": "Use metres."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "depth", "inputSchema": {"json": {"type": "object"}}}}]
        },
        "messages": turns(
            "content",
            "assistant",
            [{"text": "How deep?"}],
            [
                {"text": "Sounding."},
                {"toolUse": {"toolUseId": "c1", "name": "depth", "input": {"bay": "Sand"}}},
            ],
            [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"m": 9}}]}}],
            [{"text": "Nine."}],
        ),
    },
    "anthropic": {
        "system": [text("Use metres.")],
        "tools": [{"name": "depth", "input_schema": {"type": "object"}}],
        "messages": turns(
            "content",
            "assistant",
            [text("How deep?")],
            [text("Sounding."), USE],
            [{"type": "tool_result", "tool_use_id": "c1", "content": '{"m": 9}'}],
            [text("Nine.")],
        ),
    },
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendors_record_gives_the_same_chat(write, vendor):
    file = write(VENDORS[vendor])
    call = "Sounding." + json.dumps({"name": "depth", "arguments": {"bay": "Sand"}})
    assert documents(file, chat_template=TEMPLATE) == [
        f"depth(object)[system]Use metres.;[user]How deep?;[assistant]{call};"
        '[tooldepth]{"m": 9};[assistant]Nine.;'
    ]
    assert targets(file) == [f"{call};", "Nine.;"]


def test_results_and_text_in_one_turn_keep_their_order(tmp_path):
    calls = [USE, USE | {"id": "c2", "name": "wind"}]
    results = [{"type": "tool_result", "tool_use_id": n, "content": n} for n in ("c2", "c1")]
    file = jsonl(tmp_path / "a.jsonl", [chat("q", calls, [*results, text("So?")], "Go.")])
    (rendered,) = documents(file, chat_template=TEMPLATE)
    assert rendered.endswith(";[toolwind]c2;[tooldepth]c1;[user]So?;[assistant]Go.;")


def test_contents_that_are_text_are_no_chat(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"contents": "A passage.", "text": "A title."}])
    assert documents(file) == ["A title."]
    assert documents(file, field="contents") == ["A passage."]
