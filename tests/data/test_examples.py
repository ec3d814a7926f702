"""Chats from the cache to the steps: their trees, their sequences and their limits."""

import json
import re
from dataclasses import asdict, replace

import numpy as np
import pytest

from tests.data.samples import chat, config_for, epoch, jsonl, opened
from tests.data.trees import random_documents
from trainer.config import stored
from trainer.config.compose import compose
from trainer.config.length import run_length
from trainer.config.schema import ModelConfig, TrainConfig
from trainer.data import corpus, peeking
from trainer.data.changes import data_changes
from trainer.data.documents import Document, Example
from trainer.data.order import permutation, shuffled
from trainer.data.prepare import open_data, prepare
from trainer.data.store.trees import truncated
from trainer.errors import InputError

# Only the last turn keeps its reasoning, so each turn needs a document.
FORGETFUL = (
    "{% for m in messages %}<{{ m.role[0] }}>"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)
HEADER = len("user: q\nassistant: \n")


def thinking(turns, question="q"):
    record = chat(*[question, "yes"] * turns)
    for message in record["messages"][1::2]:
        message["reasoning_content"] = "hm"
    return record


def of_lengths(file, *lengths):
    """Chats of one turn, with so many tokens."""
    return jsonl(file, [chat("q", "x" * (length - HEADER)) for length in lengths])


def marked(document):
    tokens = zip(bytes(document.tokens.tolist()).decode(), document.trained, strict=True)
    return "".join(token.upper() if trained else token for token, trained in tokens)


def texts(sequence):
    return [marked(document) for example in sequence for document in example.documents()]


def sizes(data):
    return [[e.size for e in sequence] for sequence in data.read_examples(0, data.epoch_length)]


def with_model(config, tmp_path, **settings):
    (tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model/config.json").write_text(json.dumps(settings))
    return replace(config, model=ModelConfig(kind="hf", pretrained=str(tmp_path / "model")))


def test_chats_of_one_and_of_several_documents_are_read_back(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [thinking(1), thinking(2), thinking(1, "r")])
    data = opened(file, chat_template=FORGETFUL, seq_len=67)
    (sequence,) = data.read_examples(0, 1)
    assert data.has_examples and data.epoch_length == 1
    assert texts(sequence) == [
        "<u>q;<a>(HM)YES;",
        "<u>q;<a>(HM)YES;",
        "<u>q;<a>yes;<u>q;<a>(HM)YES;",
        "<u>r;<a>(HM)YES;",
    ]
    # The second chat's documents share "<u>q;<a>", so its 44 tokens count for 36.
    assert sizes(data) == [[16, 36, 16]]


def test_the_cache_grows_in_step_with_the_turns(tmp_path, cache):
    def bytes_after(turns):
        opened(jsonl(tmp_path / "a.jsonl", [thinking(turns)]), chat_template=FORGETFUL)
        return sum(file.stat().st_size for file in cache.glob("*/*.bin"))

    few = bytes_after(10)
    assert bytes_after(100) - few <= 10.5 * few


@pytest.mark.parametrize("seed", range(40))
def test_a_truncated_tree_is_the_tree_of_the_truncated_documents(seed):
    rng = np.random.default_rng(seed)
    documents = random_documents(rng, 4, rng.integers(1, 4, 9), 7, 30)
    for length in range(2, 30, 3):
        cut = [Document(tokens[:length], trained[:length]) for tokens, trained in documents]
        expected = Example.of(cut)
        found = truncated(Example.of(documents), length)
        assert found.size == expected.size
        for one, other in zip(found.documents(), expected.documents(), strict=True):
            assert all(map(np.array_equal, one, other))


def test_a_sequence_is_whole_chats_or_one_longer_chat(tmp_path):
    data = opened(of_lengths(tmp_path / "a.jsonl", 30, 35, 30, 200, 30, 36))
    assert sizes(data) == [[30, 35], [30], [200], [30], [36]]
    assert (data.longest_document, data.most_tokens(1)) == (200, 200)
    assert [data.counted_tokens(n, 1) for n in range(5)] == [64, 64, 200, 64, 64]
    assert (epoch(data).labels >= 0).sum() == 361 - 6 * (HEADER - 1)


@pytest.mark.parametrize("kind", ["chat", "rendered", "labelled"])
def test_nothing_is_cut_unless_a_limit_is_given(tmp_path, kind):
    record = {
        "chat": chat("q", "x" * 191),
        "rendered": {"text": "<u>q;<a>" + "x" * 191 + ";"},
        "labelled": {"input_ids": [5] * 200, "loss_mask": [0] * 8 + [1] * 192},
    }[kind]
    file = jsonl(tmp_path / "a.jsonl", [record])
    assert sizes(opened(file, chat_template=FORGETFUL)) == [[200]]
    assert sizes(opened(file, chat_template=FORGETFUL, max_len=100)) == [[101]]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_position_embeddings": 100},
        {"text_config": {"n_positions": 100}},
        {"max_position_embeddings": 50, "rope_scaling": {"type": "yarn", "factor": 2.0}},
    ],
)
def test_a_chat_beyond_the_context_is_left_out_whole(tmp_path, capsys, settings):
    config = config_for(of_lengths(tmp_path / "a.jsonl", 101, 102), tokenizer="bytes")
    config = with_model(config, tmp_path, **settings)
    assert sizes(open_data(config, None)[0]) == [[101]]
    prepare(config, None)
    said = capsys.readouterr().err
    assert "left out 1 of 2 chats for being longer than the model's context of 100" in said
    assert "use data.max_len=100" in said
    config = replace(config, data=replace(config.data, max_len=100))
    assert sizes(open_data(config, None)[0]) == [[101], [101]]


@pytest.mark.parametrize("cause", ["model=custom", "model=emulated", "data.document_mask=false"])
def test_rows_hold_joined_chats_and_say_what_they_lose(tmp_path, capsys, cause):
    def config(**keys):
        keys["document_mask"] = cause != "data.document_mask=false"
        made = config_for(file, chat_template=FORGETFUL, **keys)
        is_model = cause.startswith("model=")
        return replace(made, model=ModelConfig(kind=cause[6:])) if is_model else made

    file = jsonl(tmp_path / "a.jsonl", [thinking(2), thinking(9)])
    data = open_data(config(), None)[0]
    assert not data.has_examples and not peeking.has_examples(config())
    assert epoch(data).tokens.shape == (1, 64)
    assert texts(data.read_examples(0, 1)[0]) == ["<u>q;<a>YES;<u>q;<a>(HM)YES;"]
    prepare(config(), None)
    said = capsys.readouterr().err
    assert "left out 1 of 2 chats" in said and cause in said
    enough = int(re.search(r"use data.seq_len=(\d+)", said)[1])
    assert len(sum(sizes(open_data(config(seq_len=enough), None)[0]), [])) == 2
    with pytest.raises(InputError, match=f"{cause} each chat must fit.*data.seq_len=200"):
        open_data(config(max_len=200), None)
    # Each turn is then packed on its own, and never after a later turn that holds its answer.
    each = open_data(config(turns="each", seq_len=enough, shuffle=True), None)[0]
    rows = [texts(row) for row in each.read_examples(0, each.epoch_length)]
    assert sum(map(len, rows)) == 11 and epoch(each).tokens.shape[1] == enough


def test_text_in_a_mixture_gives_the_documents_of_its_rows(tmp_path):
    text = jsonl(tmp_path / "t.jsonl", [{"text": "ab" * n} for n in (10, 20, 2, 40, 9)])
    chats = of_lengths(tmp_path / "c.jsonl", 30, 90)
    assert not opened(text).has_examples
    data = opened([{"path": text, "weight": 1}, {"path": chats, "weight": 1}])
    assert data.has_examples
    for number, sequence in enumerate(data.read_examples(0, 6)):
        tokens, labels, positions = (array[0] for array in data.read(number, 1))
        documents = [document for example in sequence for document in example.documents()]
        found = [
            (document.tokens[at - 1], document.tokens[at], at - 1)
            for document in documents
            for at in np.flatnonzero(document.trained)
        ]
        assert found == list(
            zip(*(a[labels >= 0] for a in (tokens, labels, positions)), strict=True)
        )


@pytest.fixture
def mixture(tmp_path):
    rng = np.random.default_rng(0)
    turns = jsonl(tmp_path / "a.jsonl", [thinking(n) for n in rng.integers(1, 9, 12)])
    few = jsonl(tmp_path / "b.jsonl", [thinking(12), thinking(1)])
    text = jsonl(tmp_path / "t.jsonl", [{"text": "ab" * 200}])
    sources = [{"path": path, "weight": w} for path, w in ((turns, 3), (few, 2), (text, 1))]
    return config_for(sources, chat_template=FORGETFUL, shuffle=True)


def test_the_bounds_hold_for_every_step(mixture):
    data = open_data(mixture, None)[0]
    for each in (data, data.sample(7)):
        sequences = each.read_examples(0, 150)
        distinct = [sum(example.size for example in sequence) for sequence in sequences]
        whole = [sum(example.lengths.sum() for example in sequence) for sequence in sequences]
        for count in (1, 2, 5, 40):
            for shared, tokens in ((True, distinct), (False, whole)):
                worst = np.convolve(tokens, np.ones(count), "valid").max()
                assert worst <= each.most_tokens(count, shared) <= count * max(tokens)
    longest = max(e.lengths.max() for sequence in data.read_examples(0, 150) for e in sequence)
    assert data.longest_document == longest


def test_train_tokens_ends_the_run_at_the_step_that_reaches_it(mixture):
    data = open_data(mixture, None)[0]
    found = [sum(example.size for example in each) for each in data.read_examples(0, 200)]
    before = np.cumsum([0, *(size if size > 65 else 64 for size in found)]).tolist()
    for first, count in [(0, 0), (0, 200), (7, 1), (61, 90), (3, 4)]:
        assert data.counted_tokens(first, count) == before[first + count] - before[first]
    for wanted, steps in [(before[120], 30), (before[120] + 1, 31)]:
        config = replace(mixture, train=TrainConfig(tokens=wanted, global_batch_size=4))
        for step in (0, 11):
            at = (step, 4 * step, before[4 * step])
            length = run_length(config, data.epoch_length, *at, data.counted_tokens)
            assert (length.steps, length.tokens) == (steps, before[4 * steps])


@pytest.mark.parametrize("length", [1, 2, 17, 1000])
def test_a_whole_permutation_is_that_of_single_entries(length):
    key = 2**64 - 3
    assert permutation(length, key).tolist() == [shuffled(n, length, key) for n in range(length)]


def test_a_held_out_set_has_its_own_form(tmp_path):
    text = jsonl(tmp_path / "t.jsonl", [{"text": "ab" * 200}])
    chats = of_lengths(tmp_path / "c.jsonl", 30, 90, 40)
    config = config_for(text, eval_path={"chats": chats, "text": text})
    data, sets = open_data(config, None)
    assert [each.has_examples for each in (data, *sets.values())] == [False, True, False]
    assert sets["chats"].sample(1).has_examples and sizes(sets["chats"].sample(1)) == [[90]]
    assert sets["chats"].longest_document == 90
    assert peeking.has_examples(config, trains=False) and not peeking.has_examples(config)


def test_planning_does_not_wait_for_large_data(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(corpus, "_QUICK_BYTES", 10)
    file = of_lengths(tmp_path / "a.jsonl", 30)
    file.write_text(file.read_text() + "{broken\n")
    assert peeking.has_examples(config_for(file))
    assert peeking.peek_data(config_for(file), None) is None
    assert not peeking.has_examples(config_for(jsonl(tmp_path / "t.jsonl", [{"text": "ab" * 9}])))
    assert not peeking.has_examples(config_for(tmp_path / "missing"))
    assert not list(cache.glob("*/meta.json"))


def test_prepare_shows_the_documents_and_what_they_share(tmp_path, capsys):
    file = jsonl(tmp_path / "a.jsonl", [thinking(1), thinking(2)])
    prepare(config_for(file, chat_template=FORGETFUL), None, show=True)
    shown = capsys.readouterr().out
    assert "3 documents, of which the longest has 28 tokens; 13% of the tokens are shared" in shown
    assert "60 tokens in its documents and 36 distinct ones: 40% are shared" in shown
    assert "Document 1: 16 tokens\n  | <u>q;<a>⟦(hm)yes;⟧" in shown
    assert "the first 8\n  | <u>q;<a>yes;<u>q;<a>⟦(hm)yes;⟧" in shown


def test_a_given_seq_len_is_the_limit_unless_that_is_given_too(tmp_path):
    def limit(*overrides, earlier=None):
        if earlier is not None:
            (tmp_path / "resolved.yaml").write_text(earlier)
        return compose(overrides, earlier=tmp_path if earlier else None).data.max_len

    def run(*overrides):
        return stored.dump(compose(overrides))

    assert limit() is limit("model=llama3_8b") is limit("data.seq_len=64", "data.max_len=auto")
    assert limit() is None
    assert limit("data.seq_len=64") == limit("experiment=mesh64") == 64
    assert limit("data.seq_len=64", "data.max_len=99") == 99
    assert limit(earlier=run()) is None
    assert limit("data.seq_len=32", earlier=run("data.seq_len=64")) == 32
    assert limit("data.seq_len=32", earlier=run("data.max_len=99")) == 99
    assert limit(earlier=re.sub(r"  max_len: .*\n", "", run())) == 128  # an earlier release's


def test_a_resumed_run_may_change_only_what_changes_no_sequence(tmp_path):
    def refusals(then, now):
        earlier = config_for(file, chat_template=FORGETFUL, **then)
        record = open_data(earlier, None)[0].provenance
        config = config_for(file, chat_template=FORGETFUL, **now)
        return data_changes(config, None, record, asdict(earlier.data), FORGETFUL).refusals

    file = jsonl(tmp_path / "a.jsonl", [thinking(1), thinking(2)])
    assert refusals({}, {"max_len": 27}) == refusals({"max_len": 99}, {"turns": "each"}) == []
    assert refusals({}, {"max_len": 26}) == ["data.max_len was auto and is now 26"]
    assert refusals({"max_len": 26}, {"max_len": 99}) == ["data.max_len was 26 and is now 99"]
    assert refusals({}, {"turns": "joined"}) == ["data.turns was unset and is now joined"]
