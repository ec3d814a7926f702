"""Preference pairs as people have them."""

import json
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from tests.data.answers.conftest import CHATML, assistant, examples_of, user
from tests.data.samples import jsonl
from trainer.data.outcome import outcomes
from trainer.data.prepare import open_data, prepare
from trainer.errors import InputError

FERRY = Path(__file__).parents[3] / "examples" / "ferry"
PAIR = {"prompt": "q", "chosen": "yes", "rejected": "no"}
READ = [["U:q■A:[yes■]", "U:q■A:[no■]"]]
WHOLE = {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]}
PROMPT = "<|im_start|>user:q<|im_end|>\n<|im_start|>assistant:"
FORMS = {
    "strings": PAIR,
    "messages": {name: [(user if name == "prompt" else assistant)(PAIR[name])] for name in PAIR},
    "whole chats": WHOLE,
    "whole chats beside their question": {"prompt": "q", **WHOLE, "messages": WHOLE["chosen"]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "Alpaca": {"instruction": "q", "input": "", "chosen": "yes", "rejected": "no"},
    "Orca": {"system": "", "Question": "q", "Chosen": "yes", "Rejected": "no"},
    "Anthropic": {name: f"\n\nHuman: q\n\nAssistant: {PAIR[name]}" for name in WHOLE},
    "OpenAI": {
        "input": {"messages": [user("q")]},
        "preferred_output": [assistant("yes")],
        "non_preferred_output": [assistant("no")],
    },
}


def test_every_form_in_every_kind_of_file_is_the_same_pair(job, write):
    found = {name: job.shown(write(record), "dpo") for name, record in FORMS.items()}
    assert found == dict.fromkeys(FORMS, READ)


def test_only_what_follows_the_prompt_is_trained(job):
    before = [user("p"), assistant("b"), user("q")]
    records = [
        PAIR | {"prompt": before, "system": "s"},
        {"system": "s"} | {name: [*before, assistant(PAIR[name])] for name in WHOLE},
    ]
    both = ["S:s■U:p■A:b■U:q■A:[yes■]", "S:s■U:p■A:b■U:q■A:[no■]"]
    assert job.shown(records, "simpo") == [both, both]


def test_strings_are_not_put_in_a_template_twice_or_against_the_users_wish(job):
    rendered = [PAIR | {"prompt": PROMPT}, {name: PROMPT + PAIR[name] for name in WHOLE}]
    assert job.shown(rendered, "dpo") == [[f"<s>{one}" for one in READ[0]]] * 2
    records = [
        {"prompt": "it is", "chosen": " true", "rejected": " the end"},
        {"chosen": "it is true", "rejected": "it is the end"},
    ]
    both = ["<s>it is[ true</s>]", "<s>it is[ the end</s>]"]
    assert job.shown(records, "dpo", "data.format=text") == [both, both]


def test_a_reward_model_scores_the_last_token_of_what_the_library_renders(job, small):
    library = PreTrainedTokenizerFast(tokenizer_file=str(small.folder / "tokenizer.json"))
    (example,) = job.examples([PAIR], "reward")
    for (tokens, trained), chat in zip(example.documents(), WHOLE.values(), strict=True):
        ids = library.apply_chat_template(chat, chat_template=CHATML, return_dict=False)
        assert tokens[:-1].tolist() == ids
        assert trained.nonzero()[0].tolist() == [len(ids)]


def test_the_advice_for_other_column_names_works(job, write):
    file = write({"id": "7", "task": "q", "good_answer": "yes", "bad_answer": "no"})
    with pytest.raises(InputError, match=r"(line|row) \d: .*no fields 'chosen'") as error:
        job.shown(file, "dpo")
    advice = str(error.value).partition("add: ")[2].splitlines()[0]
    assert job.shown(file, "dpo", advice) == READ


def test_answers_are_never_trained_without_a_prompt_that_stands_elsewhere(job):
    records = [{"user_query": "q", "chosen": "I say yes", "rejected": "I say no"}]
    with pytest.raises(InputError, match="data.fields={prompt:user_query}"):
        job.shown(records, "dpo")


def test_a_pair_is_left_out_whole_and_counted(job):
    records = [
        PAIR,
        PAIR | {"rejected": "no " * 40},
        PAIR | {"rejected": " yes "},  # which the template trims
        PAIR | {"chosen": ""},
    ]
    assert job.shown(records, "dpo", "data.max_len=40") == READ
    config = job.config(records, "dpo", "data.max_len=40")
    (outcome,) = outcomes(config, None)
    assert (outcome.examples, outcome.truncated, outcome.dropped, outcome.left_out) == (1, 0, 1, 2)
    said = "\n".join(outcome.notices)
    assert "left out 1 of 2 pairs for being longer than" in said
    assert "left out 1 pair whose two answers are equal" in said and "line 3" in said
    length = said.partition("data.max_len=")[2].rpartition("data.max_len=")[2].split()[0]
    assert len(job.shown(records, "dpo", f"data.max_len={length}")) == 2


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_no_held_out_prompt_is_trained_on(job, shuffle):
    records = [PAIR | {"prompt": f"q{n % 10}", "rejected": f"no {n}"} for n in range(30)]
    config = job.config(records, "dpo", f"data.eval_fraction=0.2 data.shuffle={shuffle}")
    train, sets = open_data(config, None)
    trained, held_out = (
        [example.documents()[0].tokens.tobytes() for example in examples_of(data)]
        for data in (train, sets[""])
    )
    assert (len(trained), len(held_out)) == (24, 6) and set(trained).isdisjoint(held_out)


def test_a_held_out_file_with_trained_prompts_is_named(job, tmp_path, capsys):
    held_out = jsonl(tmp_path / "held.jsonl", [WHOLE, PAIR | {"prompt": "new"}])
    prepare(job.config([PAIR], "dpo", f"data.eval_path={held_out}"), None)
    assert "the training data has 1 of its prompts too" in capsys.readouterr().err


def test_prepare_shows_a_shipped_pair_with_its_trained_tokens(job, capsys):
    typed = f"data.eval_path={FERRY}/held_out_pairs.jsonl"
    prepare(job.config(FERRY / "pairs.jsonl", "dpo", typed), None, show=True)
    shown, notices = capsys.readouterr()
    first = json.loads((FERRY / "pairs.jsonl").read_text().splitlines()[0])
    assert "32 pairs" in shown and "8 pairs" in shown and not notices
    assert shown.index("Chosen") < shown.index(f"⟦{first['chosen']}<|im_end|>⟧")
    assert shown.index("Rejected") < shown.index(f"⟦{first['rejected']}<|im_end|>⟧")


GROUP = {"prompt": "q", "completions": ["yes", "no"], "rewards": [1, 0]}
ROLLOUT = {"prompt": "q", "completion": "yes", "advantage": 1}
CHAT = {"messages": WHOLE["chosen"]}


@pytest.mark.parametrize(
    ("record", "fitting", "others"),
    [
        (PAIR, "dpo", ["cross_entropy", "grpo"]),
        (WHOLE, "reward", ["cross_entropy", "grpo"]),
        (GROUP, "grpo", ["cross_entropy", "dpo"]),
        (ROLLOUT, "grpo", ["cross_entropy", "reward"]),
        (CHAT, "cross_entropy", ["simpo", "grpo"]),
    ],
)
def test_data_for_another_loss_is_refused_with_the_one_that_fits(
    job, write, record, fitting, others
):
    file = write(record)
    for loss in others:
        with pytest.raises(InputError, match=rf"(?s)(line|row) \d: .*loss={fitting}"):
            job.shown(file, loss)
    assert job.shown(file, fitting)


def test_plain_text_is_refused(job, tmp_path):
    (tmp_path / "a.txt").write_text("The tide is out.")
    for path in (tmp_path / "a.txt", "null"):
        with pytest.raises(InputError, match="plain text, but this loss trains on pairs"):
            job.shown(path, "dpo")


@pytest.mark.parametrize(("record", "way"), [(PAIR, 0), (FORMS["messages"], 0), (WHOLE, 1)])
def test_the_advice_for_fine_tuning_on_the_chosen_answers_works(job, record, way):
    with pytest.raises(InputError) as error:
        job.shown([record], "cross_entropy")
    advice = [word for word in str(error.value).split("'") if word.startswith("data.fields")]
    assert job.shown([record], "cross_entropy", advice[way]) == [["U:q■A:[yes■]"]]
