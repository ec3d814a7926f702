"""Under templates with the habits of popular ones, a target is trained on or its loss is told."""

import json

import jinja2
import pytest

from tests.data.samples import call, chat, config_for, epoch, jsonl, trained_runs
from trainer.data.chat import joined
from trainer.data.prepare import open_data, prepare
from trainer.errors import InputError


def template(said="{{ m.content }}", calls="", turns="messages", start=""):
    return (
        f"{start}{{% for m in {turns} %}}<|im_start|>{{{{ m.role }}}}\n{said}"
        f"{{% for c in m.tool_calls or [] %}}{calls}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
JSON_CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
FAITHFUL = template(calls=JSON_CALL, start=TOOLS)
TRIMS = template("{{ m.content | trim }}", JSON_CALL, start=TOOLS)
DROPS_REASONING = template("{{ m.content.split('</think>')[-1] }}", JSON_CALL, start=TOOLS)
KEEPS_LAST_REASONING = template(
    "{{ m.content if loop.index > last.at else m.content.split('</think>')[-1] }}",
    JSON_CALL,
    start=TOOLS + "{% set last = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.at = loop.index %}{% endif %}{% endfor %}",
)
NO_SYSTEM = "messages if m.role != 'system'"
DROPS_SYSTEM = template(calls=JSON_CALL, turns=NO_SYSTEM, start=TOOLS)
MERGES_SYSTEM = template(
    "{{ messages[0].content + '\n\n' if loop.first }}{{ m.content }}", JSON_CALL, NO_SYSTEM, TOOLS
)
IGNORES_TOOLS = template(turns="messages if m.role != 'tool'")
ADDS_STRING = template(calls="{{ c.function.name + c.function.arguments }}", start=TOOLS)
PRINTS_ARGUMENTS = template(calls="{{ c.function.name }}{{ c.function.arguments }}", start=TOOLS)
ONLY_STRING = template(
    calls="{{ c.function.name }}{{ c.function.arguments if c.function.arguments is string }}",
    start=TOOLS,
)
NEEDS_MAPPING = template(
    calls="{{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}"
    "{% endfor %}",
    start=TOOLS,
)
NEEDS_NULL = template(
    "{{ m.content or '' }}", f"{{% if m.content is none %}}{JSON_CALL}{{% endif %}}", start=TOOLS
)
NAMES_ONLY = template(calls="{{ c.function.name }}", start=TOOLS)
TAGGED = (
    "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% generation %}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
CHECKS_CALLS = (
    "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}{% endfor %}" + TRIMS
)

CALL, FIRST, LAST = 'bake{"loaf": "rågbröd"}', "<think>Ovens vary.</think> Soon. ", "Forty."
FIRST_ANSWER = " Soon. "


def bakery(arguments, rounds=1):
    messages = [{"role": "system", "content": "Speak like a baker."}]
    for n in range(rounds):
        messages += [
            {"role": "user", "content": f"Make loaf {n}."},
            call("bake", arguments),
            {"role": "tool", "content": "in the oven"},
            {"role": "assistant", "content": FIRST},
        ]
    messages += chat("How many minutes?", LAST)["messages"]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "bake"}}]}


@pytest.fixture
def outcome(tmp_path, small, capsys):
    """What is trained on, and the notices."""

    def read(source, *records, seq_len=600, **data):
        file = jsonl(tmp_path / "a.jsonl", records)
        config = config_for(
            file, tokenizer=small.folder, chat_template=source, seq_len=seq_len, **data
        )
        prepare(config, None)
        runs = trained_runs(epoch(open_data(config, None)[0]), small.decode)
        assert all(run.endswith("<|im_end|>") for run in runs)
        notices = [line.split(": ", 1)[1] for line in capsys.readouterr().err.splitlines()]
        return [run.removesuffix("<|im_end|>") for run in runs], notices

    return read


HABITS = {
    "faithful": (FAITHFUL, [CALL, FIRST, LAST], []),
    "trims": (TRIMS, [CALL, FIRST.strip(), LAST], []),
    "drops reasoning": (DROPS_REASONING, [CALL, FIRST, LAST], []),
    "keeps the last": (KEEPS_LAST_REASONING, [CALL, FIRST, LAST], []),
    "drops system": (DROPS_SYSTEM, [CALL, FIRST, LAST], ["system prompt of 1 chat"]),
    "merges system": (MERGES_SYSTEM, [CALL, FIRST, LAST], []),
    "adds a string": (ADDS_STRING, [CALL, FIRST, LAST], []),
    "prints arguments": (PRINTS_ARGUMENTS, [CALL, FIRST, LAST], []),
    "only a string": (ONLY_STRING, [CALL, FIRST, LAST], []),
    "needs a mapping": (NEEDS_MAPPING, ["bake loaf=rågbröd", FIRST, LAST], []),
    "needs null": (NEEDS_NULL, [CALL, FIRST, LAST], []),
    "checks calls": (CHECKS_CALLS, [CALL, FIRST.strip(), LAST], []),
}


def habit_of(habit, turns):
    """Joined, a turn is trained in the form that the history gives it."""
    if turns == "joined" and habit in ("drops reasoning", "keeps the last"):
        return HABITS[habit][0], [CALL, FIRST_ANSWER, LAST], ["reasoning of 1 trained"]
    return HABITS[habit]


@pytest.mark.parametrize(
    ("turns", "arguments"), [("each", '{"loaf":"r\\u00e5gbröd"}'), ("joined", {"loaf": "rågbröd"})]
)
@pytest.mark.parametrize("habit", HABITS)
def test_the_trained_text_is_right_or_its_loss_is_reported(outcome, habit, turns, arguments):
    source, expected, losses = habit_of(habit, turns)
    trained, notices = outcome(source, bakery(arguments), turns=turns)
    assert trained == expected
    assert len(notices) == len(losses)
    for loss, notice in zip(losses, notices, strict=True):
        assert loss in notice and "first in a.jsonl, line 1" in notice


@pytest.mark.parametrize("turns", ["each", "joined"])
@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (template(start=TOOLS), "calls"),
        (TAGGED, "calls"),
        (NAMES_ONLY, "arguments"),
        (template(calls=JSON_CALL, turns="messages if m.role != 'tool'"), "results"),
    ],
    ids=["calls", "tagged", "arguments", "results"],
)
def test_a_template_that_cannot_write_a_call_is_refused(outcome, source, lost, turns):
    with pytest.raises(InputError, match=f"left out 1 chat with tool {lost} .*line 1"):
        outcome(source, bakery({"loaf": "rågbröd"}), turns=turns)


@pytest.mark.parametrize("habit", HABITS)
def test_ten_times_the_joined_turns_cost_at_most_twelve_times_the_rendering(
    outcome, monkeypatch, habit
):
    source, (*round_, last), _ = habit_of(habit, "joined")
    render, messages_rendered = jinja2.Template.render, []

    def counting(self, *arguments, messages, **variables):
        messages_rendered[-1] += len(messages)
        return render(self, *arguments, messages=messages, **variables)

    monkeypatch.setattr(jinja2.Template, "render", counting)
    for rounds in (8, 80):
        messages_rendered.append(0)
        trained, _ = outcome(
            source, bakery({"loaf": "rågbröd"}, rounds), seq_len=16_000, turns="joined"
        )
        assert trained == [*round_ * rounds, last]
    assert messages_rendered[1] <= 12 * messages_rendered[0]


def test_a_template_that_numbers_and_rewrites_turns_has_a_limit(outcome, monkeypatch):
    monkeypatch.setattr(joined, "SEARCH_LIMIT", 8)
    source = template("{{ m.content | upper }}").replace("{{ m.role }}", "{{ loop.index }}")
    assert outcome(source, chat(*["q", "yes"] * 6), turns="joined") == (["YES"] * 6, [])
    with pytest.raises(InputError, match="line 1: .* limit of 8 trained turns.*generation"):
        outcome(source, chat(*["q", "yes"] * 20), turns="joined")


def test_data_of_emptied_turns_alone_is_refused_with_the_cause(outcome):
    record = chat("q", "")
    record["messages"][1]["reasoning"] = "im end"
    with pytest.raises(InputError, match="(?s)no token to train on.*reasoning of 2 trained turns"):
        outcome(FAITHFUL, record, record)
    trained, notices = outcome(FAITHFUL, record, chat("q", "a"))
    assert trained == ["a"] and "dropped 1 record with no answer" in notices[-1]


def test_a_part_that_is_left_out_is_not_mistaken_for_a_like_one_that_is_kept(outcome):
    turn = call("bake", {"loaf": "rye"}) | {"content": "I will bake rye."}
    with pytest.raises(InputError, match="1 chat with tool calls"):
        outcome(IGNORES_TOOLS, {"messages": [*chat("q")["messages"], turn]})
    trained, notices = outcome(
        DROPS_REASONING, chat("q", "<think>12</think>It is 12."), turns="joined"
    )
    assert trained == ["It is 12."] and "reasoning of 1 trained turn" in notices[0]


def test_a_reasoning_field_and_a_second_call_are_accounted_for(outcome):
    record = chat("q", "Done.")
    record["messages"][1]["reasoning_content"] = "Knead first."
    assert "reasoning of 1 trained turn" in outcome(FAITHFUL, record)[1][0]
    thinks = template("{{ m.reasoning_content }} {{ m.content }}")
    assert outcome(thinks, record) == (["Knead first. Done."], [])
    record = {"messages": [*chat("q")["messages"], call("bake", {})]}
    record["messages"][1]["tool_calls"] *= 2
    first_only = template(calls=f"{{% if loop.first %}}{JSON_CALL}{{% endif %}}")
    with pytest.raises(InputError, match="1 chat with tool calls"):
        outcome(first_only, record)


def test_tool_results_within_a_trained_turn_are_reported(outcome):
    inline = JSON_CALL + "{{ messages[3].content }}"
    source = template(calls=inline, turns="messages if m.role != 'tool'", start=TOOLS)
    trained, (notice,) = outcome(source, bakery({"loaf": "rågbröd"}), turns="joined")
    assert trained[0] == CALL + "in the oven" and "results within the trained turns" in notice


def test_records_with_tools_get_the_template_for_tool_use(outcome, tmp_path):
    named = {"default": template("plain {{ m.content }}!"), "tool_use": FAITHFUL}
    file = tmp_path / "named.json"
    file.write_text(
        json.dumps({"chat_template": [{"name": n, "template": t} for n, t in named.items()]})
    )
    trained, notices = outcome(file, chat("q", "a"), bakery({"loaf": "rågbröd"}))
    assert trained == ["plain a!", CALL, FIRST, LAST] and not notices
    file.write_text(json.dumps({"chat_template": [{"name": "tool_use", "template": FAITHFUL}]}))
    assert outcome(file, bakery({"loaf": "rågbröd"}))[0] == [CALL, FIRST, LAST]
    with pytest.raises(InputError, match="no chat template named 'default', only tool_use"):
        outcome(file, chat("q", "a"))


def test_a_record_may_give_the_template_variables(outcome):
    said = "{{ m.content | upper if shout else m.content }}"
    source = template(said, start="{{ documents[0].text if documents }}")
    record = chat("q", "yes") | {"chat_template_kwargs": {"shout": True}}
    record["documents"] = [{"text": "A recipe."}]
    assert outcome(source, record) == (["YES"], [])
    assert "documents of 1 chat" in outcome(FAITHFUL, record)[1][0]
