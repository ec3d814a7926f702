"""`data.fields` names the columns, and an error shows the value that would work."""

import json
import re

import pytest

from tests.data.samples import chat, config_for, documents, follow, jsonl, opened, table
from trainer.config.compose import compose
from trainer.data.prepare import open_data, prepare
from trainer.errors import InputError

CHAT = "user: q\nassistant: a\n"
TURNS = chat("q", "a")["messages"]


@pytest.mark.parametrize(
    ("record", "fields", "text"),
    [
        ({"Body": "bb", "text": "t", "messages": TURNS}, {"text": "body"}, "bb"),
        ({"Q": "q", "A": "a", "text": "t"}, {"prompt": "Q", "completion": "A"}, "qa"),
        (
            {"prompt": "a", "completion": "q"},
            {"prompt": "completion", "completion": "prompt"},
            "qa",
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"completion": "chosen"}, "qa"),
        ({"text": "q", "label": "no"}, {"prompt": "text", "completion": "label"}, "qno"),
        ({"talk": TURNS, "messages": chat("x", "y")["messages"]}, {"messages": "talk"}, CHAT),
        ({"messages": TURNS, "role": "s"}, {"system": "role"}, f"system: s\n{CHAT}"),
        (
            {"task": "q", "done": "a", "prompt": "p"},
            {"instruction": "task", "output": "done"},
            CHAT,
        ),
    ],
)
def test_the_named_columns_are_read_and_no_others(write, record, fields, text):
    assert documents(write(record), fields=fields) == [text]


@pytest.mark.parametrize(
    ("record", "overrides", "texts"),
    [
        ({"id": 7, "title": "t", "body": "long"}, [], ["tlong", "long"]),
        ({"Our answer": "a", "Their question": "qq", "row_id": "long id"}, [], ["qqa", "qq"]),
        ({'it\'s, {a}: "b" $HOME `c`!': "q", "2024": "aa"}, [], ["qaa", "aa"]),
        ({"true": "q", "${run.dir}": "aa"}, [], ["qaa", "aa"]),
        ({"n": 1, "dialog": TURNS}, [], [CHAT]),
        ({"body": "bb"}, ["data.field=content"], ["bb"]),
        ({"body": "bb"}, ["data.format=chat"], ["bb"]),
        ({"body": "bb"}, ["data.fields={prompt:a,completion:b}"], ["bb"]),
        (
            {"question": "q", "answer": "a", "text": "not meant"},
            ["data.fields={prompt:question,completion:anwser}"],
            ["qa"],
        ),
    ],
)
def test_each_override_that_an_error_shows_works(write, record, overrides, texts):
    file = write(record)
    with pytest.raises(InputError, match="the record has no field") as error:
        prepare(compose([f"data.path={file}", *overrides]), None)
    shown = re.findall(r"add: (.*)", str(error.value))
    if file.suffix == ".csv" and "n" in record:  # there, the number is a text too
        shown = shown[:1]
    assert [follow(advice, file, overrides)[0] for advice in shown] == texts


def test_sources_may_differ_in_their_columns(tmp_path, capsys):
    usual = jsonl(tmp_path / "usual.jsonl", [{"text": "usual"}])
    other = table(tmp_path / "other.csv", [{"body": "other"}])
    assert documents([usual, other], fields={"text": "body"}) == ["usual", "other"]
    config = config_for(usual, eval_path=other, fields={"text": "body"})
    assert open_data(config, None)[1][""].epoch_length == 1
    prepare(config, None)
    assert "a column that data.fields names is absent from 1 record" in capsys.readouterr().err
    prepare(config_for(other, eval_path=usual, fields={"text": "body"}), None, trains=False)
    with pytest.raises(InputError, match="line 1: the record has no field 'body', which data.f"):
        opened(usual, fields={"text": "body"})  # Now it comes from the cache.


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fields": {"question": "prompt"}}, "unknown role question. Write each entry as role:col"),
        ({"fields": {"text": "a", "prompt": "b"}}, "both plain text and parts of a chat"),
        ({"fields": {"text": "a"}, "field": "a"}, "both name fields"),
        ({"fields": {"prompt": "a"}, "format": "text"}, "does not go with data.format=text"),
    ],
)
def test_roles_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        opened(None, **keys)


@pytest.mark.parametrize(
    ("column", "cell", "texts"),
    [
        ("System", "Windows 11", [f"system: Windows 11\n{CHAT}", "rb"]),
        ("Loss", "0", ["rb"]),
        ("Weight", "2.5 kg", None),
        ("Tools", "Jira", None),
    ],
)
def test_a_column_that_was_not_named_is_announced_and_can_be_left_out(
    write, capsys, column, cell, texts
):
    file = write({"Q": "q", "A": "a", column: cell}, {"Q": "r", "A": "b", column: ""})
    overrides = ["data.fields={prompt:Q,completion:A}"]
    config = compose([f"data.path={file}", *overrides])
    if texts:
        prepare(config, None)
        said = capsys.readouterr().err
        assert documents(file, fields=config.data.fields) == texts
    else:
        with pytest.raises(InputError) as error:
            prepare(config, None)
        said = str(error.value)
    (advice,) = re.findall(f"'{column}' is read as .* add: (.*)", said)
    assert follow(advice, file, overrides) == ["qa", "rb"]


def test_a_role_is_switched_off_without_naming_any_column(tmp_path, capsys):
    row = {"messages": json.dumps(TURNS), "System": "Windows 11", "Label": "urgent"}
    file = table(tmp_path / "a.csv", [row])
    for overrides in ([], ["data.field=messages"]):
        prepare(compose([f"data.path={file}", *overrides]), None)
        (advice,) = re.findall("add: (.*)", capsys.readouterr().err)
        assert advice == "'data.fields={system:null}'"
        assert follow(advice, file, overrides) == [CHAT]
