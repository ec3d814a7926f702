"""No answer is trained on that its record rejects, scores, or ties to a picture."""

import re

import pytest

from tests.data.samples import chat, documents, epoch, follow, jsonl, opened, table, trained_runs
from trainer.errors import InputError


def answers(field, bad, good):
    return [{"prompt": "q", "completion": a, field: v} for a, v in (("1", good), ("0", bad))]


def ways_out(file, message, **data):
    with pytest.raises(InputError, match=message) as error:
        opened(file, **data)
    return re.findall(r"add: (.*)", str(error.value))


@pytest.mark.parametrize(("bad", "good"), [("FALSE", "TRUE"), ("False", ""), ("FALSCH", "WAHR")])
def test_a_column_of_booleans_drops_the_rejected_rows(tmp_path, bad, good):
    rows = answers("Label", bad, good)
    assert documents(table(tmp_path / "a.csv", rows)) == ["q1"]
    assert documents(jsonl(tmp_path / "a.jsonl", rows)) == ["q1"]


@pytest.mark.parametrize(
    ("field", "bad", "good", "message"),
    [
        ("label", 0, 1, "may reject the answer or name a class"),
        ("Label", "no", "yes", "may reject the answer or name a class"),
        ("reward", 0.0, 1.0, "only loss=grpo trains on rewards"),
    ],
)
def test_a_field_that_may_be_a_weight_is_refused_with_both_ways_out(
    write, field, bad, good, message
):
    file = write(*answers(field, bad, good))
    as_weight, ignored = ways_out(file, message)
    assert follow(as_weight, file) == ["q1"]
    assert follow(ignored, file) == ["q1", "q0"]


def test_the_ways_out_keep_the_columns_that_were_named(tmp_path):
    file = jsonl(
        tmp_path / "a.jsonl", [{"log": chat("q", a)["messages"], "label": a} for a in "10"]
    )
    for key, value in (("fields", {"messages": "log"}), ("field", "log")):
        as_weight, _ = ways_out(file, "'label' holds '0'", **{key: value})
        given = ["data.field=log"] if key == "field" else []
        assert follow(as_weight, file, given) == ["user: q\nassistant: 1\n"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"advantage": -0.7, "reward": 0.2}, "'reward' holds"),
        ({"advantages": [0.5, -1.5]}, "'advantages' holds"),
        ({"images": ["buoy.jpg"]}, "'images' holds an image"),
        ({"Audio": {"path": "horn.wav"}}, "'audio' holds an image, a sound"),
    ],
)
def test_rewards_and_media_are_refused_and_can_be_ignored(write, more, message):
    file = write(chat("q", "a") | more)
    (ignored,) = ways_out(file, f"(line|row) .: the field {message}")
    assert follow(ignored, file) == ["user: q\nassistant: a\n"]


def test_empty_media_and_those_beside_a_text_change_nothing(write):
    assert documents(write(chat("q", "a") | {"images": []})) == ["user: q\nassistant: a\n"]
    assert documents(write({"text": "A buoy.", "image": "buoy.jpg"})) == ["A buoy."]


@pytest.mark.parametrize(
    ("more", "message"),
    [({"images": ["AAAA"]}, "an image"), ({"reward": -1}, "rewards"), ({"label": 0}, "a class")],
)
def test_the_same_fields_are_refused_in_a_message(tmp_path, more, message):
    record = chat("q", "a")
    record["messages"][1] |= more
    assert ways_out(jsonl(tmp_path / "a.jsonl", [record]), message) == []


def test_a_question_is_trained_on_if_its_flag_asks(tmp_path):
    record = chat("first", "a", "second", "b")
    record["messages"][0]["train"] = False
    record["messages"][2]["train"] = True
    file = jsonl(tmp_path / "a.jsonl", [record])
    assert trained_runs(epoch(opened(file))) == ["a\n", "second", "b\n"]


def test_a_second_system_prompt_is_refused(write):
    file = write(chat("q", "a", system="Be kind.") | {"system": "Be brief."})
    (ignored,) = ways_out(file, "the record has another, 'Be brief.'")
    assert follow(ignored, file) == ["system: Be kind.\nuser: q\nassistant: a\n"]
