"""A record means the same in every kind of file, and its fields are honoured or refused."""

import json
from pathlib import Path

import pytest

from tests.data.samples import (
    call,
    chat,
    config_for,
    documents,
    epoch,
    jsonl,
    opened,
    parquet,
    trained_runs,
)
from trainer.data.prepare import prepare
from trainer.data.records import fields, json_files
from trainer.errors import InputError

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %};"
    "{% endfor %}"
)


def whole_json(file, rows):
    file.write_text(json.dumps(rows, indent=1))
    return file


WRITERS = {"a.jsonl": jsonl, "a.json": whole_json, "a.parquet": parquet}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    return lambda *rows: WRITERS[request.param](tmp_path / request.param, list(rows))


def targets(file, **data):
    return trained_runs(epoch(opened(file, chat_template=TEMPLATE, seq_len=600, **data)))


def texts(file):
    return documents(file, chat_template=TEMPLATE)


def test_tools_and_arguments_get_no_fields_of_other_records(write):
    calls = [("sow", {"seed": "rye", "plot": {"row": 1}}), ("reap", {"plot": {"side": "east"}})]
    tools = [[{"name": name, "takes": dict.fromkeys(given, "any")}] for name, given in calls]
    rows = [
        {"messages": [*chat("Go.")["messages"], call(*one)], "tools": own}
        for one, own in zip(calls, tools, strict=True)
    ]
    assert texts(write(*rows)) == [
        f"{json.dumps(own)}[user]Go.;[assistant]{json.dumps({'name': n, 'arguments': a})};"
        for (n, a), own in zip(calls, tools, strict=True)
    ]


def test_a_null_that_the_user_wrote_is_kept(write):
    file = write({"messages": [*chat("Go.")["messages"], call("sow", '{"seed": null}')]})
    assert targets(file) == ['{"name": "sow", "arguments": {"seed": null}};']


def test_arguments_that_are_not_json_stay_text_and_are_counted(write, capsys):
    file = write({"messages": [*chat("Go.")["messages"], call("run", "ls -l")]})
    assert targets(file) == ['{"name": "run", "arguments": "ls -l"};']
    prepare(config_for(file, chat_template=TEMPLATE), None)
    assert "arguments of 1 tool call as text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("weight", 0, 1),
        ("weight", "0", "1"),
        ("train", False, True),
        ("Training", "False", "True"),
        ("loss", False, True),
        ("masked", True, False),
    ],
)
def test_a_flag_keeps_a_turn_as_context(write, capsys, name, no, yes):
    record = chat("q", "wrong", "again", "right")
    record["messages"][1][name], record["messages"][3][name] = no, yes
    file = write(record)
    assert targets(file) == ["right;"] and "wrong" in texts(file)[0]
    prepare(config_for(file), None)
    assert "kept 1 turn as context" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "no", "yes"), [("label", False, True), ("kto_tag", "false", "true")]
)
def test_a_record_that_is_marked_as_bad_is_dropped_and_counted(write, capsys, name, no, yes):
    pairs = [{"prompt": "q", "completion": a, name: m} for a, m in (("bad", no), ("good", yes))]
    file = write(*pairs, chat("q", "worse") | {name: no}, chat("q", "unmarked"))
    assert targets(file) == ["good;", "unmarked;"]
    prepare(config_for(file), None)
    assert "dropped 2 records that a field such as 'label' marks" in capsys.readouterr().err


def test_the_label_of_a_text_or_a_topic_changes_nothing(write):
    assert documents(write({"text": "A dull film.", "label": 0})) == ["A dull film."]
    assert targets(write(chat("q", "a") | {"label": "geography"})) == ["a;"]


def test_a_label_that_is_named_as_the_weight_drops_its_record(write):
    file = write(*({"prompt": "q", "completion": f"a{n}", "label": n} for n in (0, 1)))
    assert targets(file, fields={"weight": "label"}) == ["a1;"]


@pytest.mark.parametrize(
    ("record", "fields", "text"),
    [
        ({"prompt": "Add.", "input": "1 2", "completion": "3"}, None, "Add.\n\n1 23"),
        ({"prompt": "Add.", "context": "1 2", "completion": "3"}, None, "Add.\n\n1 23"),
        ({"prompt": "Add 1 2.", "input": "1 2", "completion": "3"}, None, "Add 1 2.3"),
        ({"prompt": "Add.", "input": "", "completion": "3"}, None, "Add.3"),
        ({"input": "1 2", "output": "3"}, {"prompt": "input", "completion": "output"}, "1 23"),
        (
            {"q": "Add.", "numbers": "1 2", "a": "3"},
            {"prompt": "q", "input": "numbers", "completion": "a"},
            "Add.\n\n1 23",
        ),
        (
            {"instruction": "Add.", "input": "1", "context": "2", "output": "3"},
            None,
            "user: Add.\n\n1\n\n2\nassistant: 3\n",
        ),
    ],
)
def test_an_input_joins_its_question_once(write, capsys, record, fields, text):
    assert documents(write(record), fields=fields) == [text]
    prepare(config_for(write(record), fields=fields), None)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (chat("q", "a") | {"input": "more"}, None),
        ({"q": "q", "a": "a", "context": "more"}, {"prompt": "q", "completion": "a"}),
    ],
)
def test_a_part_of_the_question_that_is_left_out_is_announced(write, capsys, record, fields):
    prepare(config_for(write(record), fields=fields), None)
    assert "'history' beside the prompt of 1 record" in capsys.readouterr().err


@pytest.mark.parametrize(
    "more",
    [
        {"instruction": "more"},
        {"history": [["more", "b"]]},
        {"prompt": chat("q")["messages"], "input": "more"},
    ],
)
def test_a_prompt_that_may_lack_a_part_of_its_question_is_refused(write, more):
    file = write({"prompt": "q", "completion": "a"} | more)
    with pytest.raises(InputError, match="text that the prompt lacks.*data.fields={prompt:prompt}"):
        opened(file)
    assert targets(file, fields={"prompt": "prompt"}) == ["a;"]


def flagged(**flags):
    return {"messages": [*chat("q")["messages"], {"role": "assistant", "content": "a", **flags}]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (flagged(weight=0.5), "'weight' holds 0.5"),
        (flagged(train="sometimes"), "'train' holds 'sometimes'"),
        (flagged(train_detail=[{"begin_offset": 0}]), "'train_detail' marks characters"),
        (flagged() | {"weight": 3}, "'weight' holds 3"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference pair"),
        (chat("q") | {"chosen": "a", "rejected": "b"}, "preference pair"),
        ({"instruction": "q", "chosen": "a", "rejected": "b"}, "preference pair"),
        ({"question": "q", "answer": "a"}, "Its fields are: 'question', 'answer'"),
        ({"messages": [{"from": "function_call", "value": "sow("}]}, "'function_call' .* not JSON"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(write, record, message):
    with pytest.raises(InputError, match=f"(line|row) .: .*{message}"):
        opened(write(record))


def test_naming_the_answer_as_the_field_is_announced(write, capsys):
    prepare(config_for(write({"instruction": "q", "output": "an answer"}), field="output"), None)
    assert "leaves out the question of 1 record" in capsys.readouterr().err


def test_alpaca_records_are_chats(write):
    file = write(
        {"instruction": "Translate.", "input": "hei", "output": "hello"},
        {"instruction": "And now?", "input": "", "output": "bye", "history": [["Hi?", "hi"]]},
        {"instruction": "Who?", "context": "Ola did.", "response": "Ola", "system": "Be brief."},
    )
    assert targets(file) == ["hello;", "hi;", "bye;", "Ola;"]
    assert texts(file) == [
        "[user]Translate.\n\nhei;[assistant]hello;",
        "[user]Hi?;[assistant]hi;[user]And now?;[assistant]bye;",
        "[system]Be brief.;[user]Who?\n\nOla did.;[assistant]Ola;",
    ]


def test_an_empty_cell_is_an_absent_field(write, capsys):
    file = write(
        {"instruction": "Add.", "input": float("nan"), "output": "5", "weight": float("nan")},
        {"instruction": "Unanswered.", "output": None},
        {"prompt": None, "completion": "bad", "weight": 0.0},
    )
    assert texts(file) == ["[user]Add.;[assistant]5;"]
    prepare(config_for(file), None)
    assert "dropped 1 record with no answer" in capsys.readouterr().err


def test_older_ways_to_write_a_tool_call_mean_the_same(write):
    function = {"name": "sow", "arguments": {"seed": "rye"}}
    turns = [("human", "Go."), ("function_call", json.dumps(function)), ("observation", "done")]
    sharegpt = {"conversations": [{"from": who, "value": said} for who, said in turns]}
    result = {"role": "tool", "content": "done"}
    older = {"role": "assistant", "content": None, "function_call": function}
    file = write(sharegpt, {"messages": [*chat("Go.")["messages"], older, result]})
    assert texts(file) == [f"[user]Go.;[assistant]{json.dumps(function)};[tool]done;"] * 2
    assert targets(file) == [f"{json.dumps(function)};"] * 2


def test_a_list_of_messages_is_a_chat_and_a_lone_message_is_refused(tmp_path):
    turns = [{"role": "user", "text": "q"}, {"role": "assistant", "text": "a"}]
    for file in (
        jsonl(tmp_path / "a.jsonl", [turns, chat("q", "a")["messages"]]),
        whole_json(tmp_path / "a.json", [turns, turns]),
    ):
        assert texts(file) == ["[user]q;[assistant]a;"] * 2 and targets(file) == ["a;"] * 2
    with pytest.raises(InputError, match="line 1: .* one message and not a chat"):
        opened(jsonl(tmp_path / "b.jsonl", [{"role": "user", "text": "Alone."}]))
    assert documents(tmp_path / "b.jsonl", field="text") == ["Alone."]


@pytest.mark.parametrize("size", [1, 7, 500])
def test_a_wrapped_list_past_the_record_limit_is_read_as_records(monkeypatch, size):
    monkeypatch.setattr(json_files, "RECORD_LIMIT", 200)
    rows = [{"text": f"record {n}"} for n in range(100)]

    def read(value):
        text = json.dumps(value, indent=0)
        blocks = (text[at : at + size] for at in range(0, len(text), size))
        return list(json_files.json_records(Path("a"), blocks, lambda name: name == "text"))

    found = read({"version": 123456789, "data": rows, "licence": {"name": "free"}})
    assert found == [(f"line {4 + 3 * n}", row) for n, row in enumerate(rows)]
    with pytest.raises(InputError, match="limit of 200"):
        read({"text": "a record with its sources", "data": rows})
    with pytest.raises(InputError, match="'text' follows a long list"):
        read({"data": rows, "text": "a record with its sources"})


def test_a_long_record_is_the_same_when_it_is_read_field_by_field(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_WRAPPER_SIZE", 10)
    rows = [{"id": n, "text": f"record {n}", "data": [{"text": "a source"}]} for n in range(3)]
    assert documents(jsonl(tmp_path / "a.jsonl", rows)) == [row["text"] for row in rows]


def test_a_chat_past_a_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(fields, "MESSAGE_LIMIT", 10)
    monkeypatch.setattr(fields, "CHAT_LIMIT", 300)
    assert len(targets(write(chat(*"qa" * 5)))) == 5
    for record, limit in [
        (chat(*"qa" * 6), "10 messages"),
        (chat("q", "a" * 300), "300 bytes"),
        (chat("q", "船" * 100), "300 bytes"),
        ({"prompt": "q" * 300, "completion": "a"}, "300 bytes"),
    ]:
        with pytest.raises(InputError, match=f"longer than the limit of {limit}"):
            opened(write(record))


def test_a_nested_parquet_record_has_the_limit_of_all_records(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "RECORD_LIMIT", 1000)
    for size in (1500, 9000):
        with pytest.raises(InputError, match="row 1: the record is longer than the limit of 1,000"):
            opened(parquet(tmp_path / "a.parquet", [chat("q", "a" * size)]))
