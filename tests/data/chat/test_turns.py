"""Each turn is trained as the model would generate it, under templates with published habits."""

import random
from itertools import groupby

import jinja2
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.data.samples import call, chat, config_for, epoch, jsonl, opened, trained_runs
from trainer.data import tokenizer as tokenizers
from trainer.data.chat import encoding, history, targets
from trainer.data.chat.turn_ends import stop_tokens, writes_end_token
from trainer.data.prepare import prepare
from trainer.errors import InputError

# In templates and expected texts, these stand for special tokens.
SHORT = {"▶": "<|im_start|>", "■": "<|im_end|>", "◆": "<|eot|>", "▷": "<|head|>"}
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}"
LAST_QUESTION = (
    "{% set last = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.at = loop.index %}{% endif %}{% endfor %}"
)


def template(said="{{ m.content }}", prompt="", start="", end="■"):
    return (
        f"{start}{{% for m in messages %}}▶{{{{ m.role[0] }}}}:{{% if m.role == 'assistant' %}}"
        f"{said}{CALLS}{{% else %}}{{{{ m.content }}}}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}▶a:{prompt}{{% endif %}}"
    )


def thought(when, field="reasoning_content"):
    said = f"{{{{ m.{field} or '' }}}}"
    return f"{{% if {when} %}}<think>{said}</think>{{% endif %}}{{{{ m.content }}}}"


PLAIN = template()
LAST_THOUGHT = template(thought("loop.last and m.reasoning_content"))
ROUND_THOUGHTS = template(thought("loop.index > last.at"), "<think>", LAST_QUESTION)
SWITCHED = template(thought("loop.last"), "<think>{{ '' if enable_thinking else '</think>' }}")
SWITCHED_HEAD = template(thought("m.reasoning_content"), start="{{ '!' if enable_thinking }}")
OPENS = template("{{ m.content.split('</think>')[-1] }}", "<think>")
CLOSED = template(thought("loop.last"), "<think></think>")
CHANNEL = template(
    "{% if m.reasoning and m.tool_calls %}(hm {{ m.reasoning }} so){% endif %}{{ m.content }}",
    "{{ '' if enable_thinking else '(hm so)' }}",
)
NO_END = template(end="").replace("▶", "{{ '◆' if m and m.role == 'tool' else '▶' }}")
MOVES_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'").replace(
    "{% else %}", "{% else %}{{ messages[0].content if loop.last }}"
)
NUMBERS = PLAIN.replace("▶{{", "▶{{ loop.index }}{{").replace("▶a", "▶{{ messages | length + 1 }}a")
TWO_THOUGHTS = template(thought("loop.revindex <= 4"), "<think>")


def spelled(text):
    return text.translate(str.maketrans(SHORT))


def thinking(*turns, field="reasoning_content"):
    record = chat(*turns)
    for message in record["messages"][1::2]:
        message[field] = message["content"].lower()
    return record


def calling(**more):
    result = {"role": "tool", "content": "4"}
    asked, answer = chat("q", "A")["messages"]
    return {"messages": [asked, call("f", {}) | more, result, answer | more]}


@pytest.fixture
def documents(tmp_path, small):
    def read(source, record, **data):
        file = jsonl(tmp_path / "a.jsonl", [record])
        data = {"tokenizer": small.folder, "chat_template": spelled(source), **data}
        ((example,),) = opened(file, **data).read_examples(0, 1)
        return example.documents()

    return read


@pytest.fixture
def shown(documents, small):
    """A chat's documents, with the trained tokens in brackets."""

    def show(document):
        text = ""
        for trained, run in groupby(zip(*document, strict=True), key=lambda pair: pair[1]):
            said = small.decode([token for token, _ in run])
            text += f"⟦{said}⟧" if trained else said
        for short, token in SHORT.items():
            text = text.replace(token, short)
        return text

    return lambda *arguments, **data: [*map(show, documents(*arguments, **data))]


CASES = {
    "history as written": (
        template(end="■\n").replace("\n", "{{ '\\n' }}"),
        chat("q", "A", "r", "B"),
        ["▶u:q■\n▶a:⟦A■⟧\n▶u:r■\n▶a:⟦B■⟧\n"],
    ),
    "history without reasoning": (
        LAST_THOUGHT,
        thinking("q", "A", "r", "B"),
        ["▶u:q■▶a:⟦<think>a</think>A■⟧", "▶u:q■▶a:A■▶u:r■▶a:⟦<think>b</think>B■⟧"],
    ),
    "a round of calls is one document": (
        ROUND_THOUGHTS,
        calling(reasoning_content="t"),
        ["▶u:q■▶a:<think>⟦t</think>f()■⟧▶t:4■▶a:<think>⟦t</think>A■⟧"],
    ),
    "an opened thought is closed": (OPENS, chat("q", "A"), ["▶u:q■▶a:<think>⟦</think>A■⟧"]),
    "an opened thought is filled": (OPENS, thinking("q", "A"), ["▶u:q■▶a:<think>⟦a</think>A■⟧"]),
    "a thought that is cut out": (
        OPENS,
        chat("q", "<think>a </think> A"),
        ["▶u:q■▶a:<think>⟦a </think> A■⟧"],
    ),
    "another opened tag": (
        template(prompt="<plan>"),
        thinking("q", "A"),
        ["▶u:q■▶a:<plan>⟦a</plan>A■⟧"],
    ),
    "a channel that the history lacks": (CHANNEL, chat("q", "A"), ["▶u:q■▶a:(hm so)⟦A■⟧"]),
    "a channel only for calls": (CHANNEL, thinking("q", "A"), ["▶u:q■▶a:⟦(hm a so)A■⟧"]),
    "a prompt that always closes": (
        CLOSED,
        thinking("q", "A"),
        ["▶u:q■▶a:<think></think>⟦<think>a</think>A■⟧"],
    ),
    "the switch follows the turn": (
        SWITCHED,
        chat("q", "<think>a</think>A", "r", "B"),
        ["▶u:q■▶a:<think>⟦a</think>A■⟧", "▶u:q■▶a:A■▶u:r■▶a:<think></think>⟦B■⟧"],
    ),
    "the next role ends a turn": (NO_END, calling(), ["▶u:q▶a:⟦f()◆⟧t:4▶a:⟦A▶⟧"]),
    "the end token ends a turn": (
        PLAIN.replace("▶", "").replace("■", ";"),
        chat("q", "A", "r", "B"),
        ["u:q;a:⟦A;</s>⟧", "u:q;a:A;u:r;a:⟦B;</s>⟧"],
    ),
    "two tokens end a turn": (template(end="◆■"), chat("q", "A"), ["▶u:q◆■▶a:⟦A◆■⟧"]),
    "a token that ends the chat": (
        PLAIN + "{{ '' if add_generation_prompt else eos_token }}",
        chat("q", "A"),
        ["▶u:q■▶a:⟦A■⟧</s>"],
    ),
    "another token in the history": (
        template(end="{{ '◆' if loop.last and m.role == 'assistant' else '■' }}"),
        chat("q", "A", "r", "B"),
        ["▶u:q■▶a:⟦A◆⟧", "▶u:q■▶a:A■▶u:r■▶a:⟦B◆⟧"],
    ),
    "a system prompt that moves": (
        MOVES_SYSTEM,
        chat("q", "A", "r", "B", system="S"),
        ["▶u:Sq■▶a:⟦A■⟧", "▶u:q■▶a:A■▶u:Sr■▶a:⟦B■⟧"],
    ),
    "no generation prompt": (
        PLAIN.replace("▶a:", ""),
        chat("q", "A", "r", "B"),
        ["▶u:q■▶a:⟦A■⟧▶u:r■▶a:⟦B■⟧"],
    ),
    "only calls are written": (
        "{% for m in messages %}" + CALLS + "■{% endfor %}",
        {"messages": calling()["messages"][:2]},
        ["■⟦f()■⟧"],
    ),
    "only parts are written": (
        PLAIN.replace("m.content", "m.content[0].text"),
        chat("q", "A"),
        ["▶u:q■▶a:⟦A■⟧"],
    ),
    "tags leave out the thought": (
        template("({{ m.reasoning }}){% generation %}{{ m.content }}{% endgeneration %}"),
        thinking("q", "A"),
        ["▶u:q■▶a:(a)⟦A■⟧"],
    ),
    "a greeting": (
        template(start="{{ messages[0].content[:0] }}"),
        {"messages": chat("", "Hi", "q", "A")["messages"][1:]},
        ["▶a:⟦Hi■⟧▶u:q■▶a:⟦A■⟧"],
    ),
    "a greeting that is never generated": (
        LAST_QUESTION + "{{ raise_exception('no question') if not last.at }}" + PLAIN,
        {"messages": chat("", "Hi", "q", "A")["messages"][1:]},
        ["▶a:Hi■▶u:q■▶a:⟦A■⟧"],
    ),
    "text and a thought before a call": (
        template(
            "{{ raise_exception('both') if m.thinking and m.content }}" + thought(1, "thinking")
        ),
        {"messages": [*chat("q")["messages"], call("f", {}) | {"content": "X", "reasoning": "t"}]},
        ["▶u:q■▶a:⟦<think>t\n\nX</think>f()■⟧"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_turn_follows_its_generation_prompt_up_to_its_stop_token(shown, case):
    source, record, expected = CASES[case]
    assert shown(source, record) == expected


@pytest.mark.parametrize("turns", ["each", "joined"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_is_given_under_the_name_that_the_template_reads(shown, read, turns):
    records = [thinking("q", "A", field=name) for name in ("reasoning_content", "reasoning")]
    records += [chat("q", "<think>\na\n</think>\n\nA"), chat("q", "a</think>A")]
    for record in records:
        found = shown(template(thought("loop.last", read)), record, turns=turns)
        assert found == ["▶u:q■▶a:⟦<think>a</think>A■⟧"]


def test_joined_turns_are_the_whole_chat_with_a_stop_token(shown):
    record = thinking("q", "A", "r", "B")
    expected = {
        LAST_THOUGHT: "▶u:q■▶a:⟦A■⟧▶u:r■▶a:⟦<think>b</think>B■⟧",
        CLOSED: "▶u:q■▶a:⟦A■⟧▶u:r■▶a:⟦<think>b</think>B■⟧",
        NO_END: "▶u:q▶a:⟦A▶⟧u:r▶a:⟦B▶⟧",
    }
    for source, text in expected.items():
        assert shown(source, record, turns="joined") == [text]


def test_a_records_variables_win_over_the_jobs_and_those_over_the_turn(shown):
    job = {"chat_template_kwargs": {"enable_thinking": True, "name": "J"}}
    source = "{{ name }}" + SWITCHED
    assert shown(source, chat("q", "A"), **job) == ["J▶u:q■▶a:<think>⟦</think>A■⟧"]
    record = thinking("q", "A") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert shown(source, record, **job) == ["J▶u:q■▶a:<think></think>⟦A■⟧"]


def test_flags_hold_in_each_document(shown):
    def part(text, train):
        return {"type": "text", "text": text, "train": train}

    answer = [part("<think>a", True), part("0</think>1", False), part("A", True)]
    record = chat("q", answer, [part("R", True)], "B", "s", "C", [part("T", True)])
    record["messages"][3]["weight"] = 0
    assert shown(LAST_THOUGHT, record) == [
        "▶u:q■▶a:⟦<think>a⟧0⟦</think>⟧1⟦A■⟧",
        "▶u:q■▶a:1A■▶u:⟦R⟧■▶a:B■▶u:s■▶a:⟦C■⟧▶u:⟦T⟧■",
    ]


def test_generation_stops_on_what_is_trained(small):
    tokenizer = tokenizers.load_tokenizer(config_for(None, tokenizer=small.folder))
    ends_calls = template(end="{{ '◆' if m.tool_calls else '■' }}")
    no_tokens = PLAIN.replace("▶", "").replace("■", ";")
    for source, stops in ((NO_END, "▶◆"), (ends_calls, "■◆"), (no_tokens, "</s>")):
        templates = {"default": spelled(source)}
        assert small.decode(stop_tokens(tokenizer, templates, None)) == spelled(stops)
        assert not writes_end_token(tokenizer, templates)


def random_chat(rng, turns, system):
    messages = [{"role": "system", "content": "Be brief."}] * system
    is_plain = rng.random() < 0.3
    for n in range(turns):
        if not n or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": f"the question {n}"})
        answer = {"role": "assistant", "content": f"the answer {n}"}
        if not is_plain and rng.random() < 0.7:
            answer["reasoning_content"] = f"the reason {n}"
        if not is_plain and n < turns - 1 and rng.random() < 0.6:
            calls = {"tool_calls": call("f", {})["tool_calls"]}
            messages += [answer | calls, {"role": "tool", "content": f"the result {n}"}]
        else:
            messages.append(answer)
    return messages


@pytest.mark.parametrize(
    "source",
    [PLAIN, LAST_THOUGHT, ROUND_THOUGHTS, SWITCHED_HEAD, MOVES_SYSTEM, NUMBERS, TWO_THOUGHTS],
    ids=["plain", "last", "round", "head", "moves", "numbers", "two"],
)
@pytest.mark.parametrize("space", ["", " "], ids=["tight", "spaced"])
def test_the_tokens_before_each_turn_are_those_of_its_prompt_alone(documents, small, source, space):
    """A prompt that ends in a space has other tokens alone than before a word."""
    source = source.replace(":{% if", f":{space}{{% if").replace("▶a:", f"▶a:{space}")
    source = source.replace("}}a:", f"}}}}a:{space}")
    render = jinja2.Template(spelled(source)).render
    rng = random.Random(0)
    for turns in (2, 7, 11, 19):
        messages = random_chat(rng, turns, system=True)
        expected = []
        for n, message in enumerate(messages):
            if message["role"] == "assistant":
                thinks = "reasoning_content" in message
                prompt = render(
                    messages=messages[:n], add_generation_prompt=True, enable_thinking=thinks
                )
                expected.append(small.encode(prompt)[1:])
        found = [
            tokens[:n].tolist()
            for tokens, trained in documents(source, {"messages": messages})
            for n in range(1, len(tokens))
            if trained[n] and not trained[n - 1]
        ]
        assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(("turns", "quiet"), [(2, {0}), (8, {2, 3, 4, 5})])
def test_a_question_that_steers_the_template_changes_only_its_own_prompts(shown, turns, quiet):
    start = (
        "{% set mode = namespace(quiet=false) %}{% for m in messages if m.role == 'user' %}"
        "{% set mode.quiet = '/quiet' in m.content or mode.quiet and '/loud' not in m.content %}"
        "{% endfor %}"
    )
    questions = {min(quiet): "/quiet", max(quiet) + 1: "/loud"}
    record = chat(*(text for n in range(turns) for text in (questions.get(n, "q"), f"A{n}")))
    found = "".join(shown(template(prompt="{{ '!' if mode.quiet }}", start=start), record))
    for n in range(turns):
        assert f"▶a:{'!' * (n in quiet)}⟦A{n}■⟧" in found


def test_a_second_thought_is_counted(tmp_path, small, capsys):
    file = jsonl(tmp_path / "a.jsonl", [thinking("q", "A"), chat("q", "A")])
    for source in (CLOSED, SWITCHED):
        prepare(config_for(file, tokenizer=small.folder, chat_template=spelled(source)), None)
        notices = capsys.readouterr().err
        assert ("reasoning of 1 turn is trained as a second" in notices) == (source == CLOSED)


@pytest.mark.parametrize("turns", ["each", "joined"])
def test_without_a_template_bytes_write_tool_calls(tmp_path, turns):
    record = calling()
    record["messages"][1]["tool_calls"] += call("g", {"port": "Cork"})["tool_calls"]
    data = opened(jsonl(tmp_path / "a.jsonl", [record]), turns=turns)
    assert trained_runs(epoch(data)) == ['f({}) g({"port": "Cork"})\n', "A\n"]


def test_a_turn_gets_no_space_that_only_the_start_of_a_text_would(tmp_path, documents):
    pieces = ["?", "▁", "u", "a", "q", ":", "A", "▁A"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "A")], unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([*SHORT.values()])
    backend.save(str(tmp_path / "tokenizer.json"))
    source = PLAIN.replace(":{% if", ": {% if").replace("▶a:", "▶a: ")
    ((tokens, trained),) = documents(source, chat("q", "A"), tokenizer=tmp_path / "tokenizer.json")
    assert [*map(backend.id_to_token, tokens[-4:])] == [":", "▁", "A", "<|im_end|>"]
    assert trained[-4:].tolist() == [False, False, True, True]


@pytest.mark.parametrize("source", [PLAIN, ROUND_THOUGHTS, SWITCHED_HEAD])
def test_ten_times_the_turns_cost_at_most_twelve_times_the_work(documents, monkeypatch, source):
    render = jinja2.Template.render
    encode = tokenizers.HuggingFace.encode
    rendered = []
    encoded = []

    def counting_render(self, *arguments, messages, **variables):
        rendered[-1] += len(messages)
        return render(self, *arguments, messages=messages, **variables)

    def counting_encode(self, texts, offsets):
        encoded[-1] += sum(map(len, texts))
        return encode(self, texts, offsets)

    monkeypatch.setattr(jinja2.Template, "render", counting_render)
    monkeypatch.setattr(tokenizers.HuggingFace, "encode", counting_encode)
    messages = random_chat(random.Random(0), 20, system=False)
    for times in (1, 10):
        rendered.append(0)
        encoded.append(0)
        documents(source, {"messages": messages * times})
    assert rendered[1] <= 12 * rendered[0] and encoded[1] <= 12 * encoded[0]


@pytest.mark.parametrize(
    ("module", "limit", "source"),
    [
        (history, "TURN_LIMIT", PLAIN),
        (history, "SLOW_TURN_LIMIT", NUMBERS),
        (targets, "CHARACTER_LIMIT", OPENS),
        (encoding, "CHARACTER_LIMIT", template(" {{ m.content }}", " ")),
    ],
)
def test_past_a_limit_a_chat_is_refused_and_can_be_joined(
    shown, monkeypatch, module, limit, source
):
    monkeypatch.setattr(module, limit, 6)
    record = chat(*["q", "the"] * 7)
    with pytest.raises(InputError, match="limit of 6 .*data.turns=joined"):
        shown(source, record)
    assert shown(source, record, turns="joined")[0].count("the■⟧") == 7


@pytest.mark.parametrize("turns", ["each", "joined"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_chat_whose_call_is_lost_is_left_out(tmp_path, small, capsys, turns, is_trained):
    source = spelled(PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    twice = calling()
    twice["messages"][1]["tool_calls"] += call("g", {})["tool_calls"]
    twice["messages"][1]["weight"] = is_trained

    def prepared(others):
        file = jsonl(tmp_path / "a.jsonl", [calling()] * others + [twice])
        keys = {"tokenizer": small.folder, "chat_template": source, "turns": turns}
        prepare(config_for(file, **keys), None)
        data = opened(file, **keys)
        return sum(map(len, data.read_examples(0, data.epoch_length)))

    assert prepared(99) == 99
    notices = capsys.readouterr().err
    assert "left out 1 chat with tool calls" in notices and "no answer" not in notices
    with pytest.raises(InputError, match="(?s)cannot write 1 of its 99 chats.*line 99"):
        prepared(98)
