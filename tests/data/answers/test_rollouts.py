"""Groups of rollouts as samplers write them, and the columns of a custom loss."""

import statistics

import pytest

from tests.data.answers.conftest import assistant, user
from tests.data.answers.test_pairs import FERRY, PAIR
from trainer.data.outcome import outcomes
from trainer.data.prepare import open_data, prepare
from trainer.errors import InputError

ANSWERS = ["yes", "no", "maybe"]
REWARDS = [1.0, 0.0, 0.25]
ADVANTAGES = [(r - statistics.mean(REWARDS)) / (statistics.stdev(REWARDS) + 1e-4) for r in REWARDS]
GROUP = {"prompt": "q", "completions": ANSWERS, "rewards": REWARDS}
READ = [f"U:q■A:[{answer}■]" for answer in ANSWERS]
EACH = list(zip(ANSWERS, REWARDS, ADVANTAGES, strict=True))
FORMS = {
    "lists": [GROUP],
    "messages": [GROUP | {"prompt": [user("q")], "completions": [[assistant(a)] for a in ANSWERS]}],
    "neighbours": [{"prompt": "q", "completion": a, "reward": r} for a, r, _ in EACH],
    "advantages": [{"prompt": "q", "response": a, "advantage": x} for a, _, x in EACH],
    "chats": [{"messages": [user("q"), assistant(a)], "reward": r, "group": 4} for a, r, _ in EACH],
}


def advantages(examples):
    return [example.columns["advantage"].tolist() for example in examples]


def test_every_form_in_every_kind_of_file_is_the_same_group(job, write):
    for name, records in FORMS.items():
        file = write(*records)
        assert job.shown(file, "grpo") == [READ], name
        assert advantages(job.examples(file, "grpo")) == [pytest.approx(ADVANTAGES)], name


def test_data_fields_names_the_columns(job, write):
    file = write(*({"task": "q", "sample": a, "score": r, "n": 1} for a, r, _ in EACH))
    typed = "data.fields={prompt:task,completion:sample,reward:score,group:n}"
    assert job.shown(file, "grpo", typed) == [READ]
    assert advantages(job.examples(file, "grpo", typed)) == [pytest.approx(ADVANTAGES)]


def test_a_named_group_is_gathered_from_the_whole_file(job):
    records = [
        {"prompt": prompt, "completion": answer, "reward": sign * reward, "group": prompt}
        for answer, reward, _ in EACH
        for prompt, sign in (("q", 1), ("p", -1))
    ]
    negated = [-advantage for advantage in ADVANTAGES]
    found = advantages(job.examples(records, "grpo"))
    assert found == [pytest.approx(ADVANTAGES), pytest.approx(negated)]
    with pytest.raises(InputError, match="Sort the records by their prompts"):
        job.examples(records, "grpo", "data.fields={group:null}")


def test_equal_rewards_and_a_group_of_one_have_no_advantage(job):
    records = [GROUP | {"rewards": [0.1] * 3}, GROUP | {"completions": ["a"], "rewards": [5]}]
    assert advantages(job.examples(records, "grpo")) == [[0, 0, 0], [0]]
    said = "\n".join(outcomes(job.config(records, "grpo"), None)[0].notices)
    assert "every advantage is 0 in 1 group" in said and "only one rollout" in said


def test_a_rollout_is_trained_as_it_was_sampled(job):
    record = GROUP | {
        "completions": ["yes ", "no", ""],
        "finish_reason": ["stop", "length", "stop"],
    }
    assert job.shown([record], "grpo") == [["U:q■A:[yes ■]", "U:q■A:[no]", "U:q■A:[■]"]]


def test_logprobs_follow_their_tokens(job, small):
    counts = [len(small.encode(answer)) for answer in ANSWERS]  # <s> counts for the stop token
    logprobs = [[-n - k / 8 for k in range(count)] for n, count in enumerate(counts)]
    choices = [
        {"message": assistant(answer), "logprobs": {"content": [{"logprob": p} for p in own]}}
        for answer, own in zip(ANSWERS, logprobs, strict=True)
    ]
    records = [GROUP | {"logprobs": logprobs}, GROUP | {"completions": choices}]
    for example in job.examples(records, "grpo"):
        assert example.token_columns["logprobs"].tolist() == sum(logprobs, [])


@pytest.mark.parametrize("logprobs", [[-1, -2], [-1, 0, -2], [0, 0, -1, 0, -2]])
def test_ids_are_read_with_their_mask_and_any_span_of_logprobs(job, write, logprobs):
    rollout = {"completion_mask": [0, 0, 1, 0, 1], "logprobs": logprobs}
    file = write(*({"input_ids": [9, 8, 7, 6, n], "reward": n, **rollout} for n in (5, 4)))
    (example,) = job.examples(file, "grpo")
    assert [tokens[trained].tolist() for tokens, trained in example.documents()] == [[7, 5], [7, 4]]
    assert example.token_columns["logprobs"].tolist() == [-1, -2, -1, -2]
    assert advantages([example]) == [pytest.approx([0.707, -0.707], abs=1e-3)]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"rewards": [1, float("nan"), 0]}, "completion 2, the field 'rewards' holds nan"),
        ({"rewards": [1, 0, 1e39]}, "completion 3, .* not a finite number"),
        ({"rewards": [1, None, 0]}, "completion 2, the field 'rewards' is empty"),
        ({"rewards": [1, "0,5", 0]}, "with a decimal point"),
        ({"rewards": [1, 0]}, "2 values for 3 completions"),
        ({"rewards": 1}, "not a list"),
        ({"logprobs": [[-1.0] * 9] * 3}, r"completion 1, .* 9 values for \d trained tokens"),
        ({"logprobs": [[0.5]] * 3}, "no log-probability is above 0"),
        ({"completions": ["a"] * 5000}, "limit of 4,096 rollouts"),
        ({"completions": ["a", 7, "b"]}, "not a string or messages"),
    ],
)
def test_an_error_names_its_line(job, wrong, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        job.examples([GROUP, GROUP | wrong, GROUP], "grpo")


def test_a_group_with_a_long_rollout_is_left_out_whole(job):
    records = [GROUP | {"completions": ["a", "b " * 40, "c"]}, GROUP]
    assert job.shown(records, "grpo", "data.max_len=40") == [READ]


def test_prepare_shows_a_shipped_group_with_its_advantages(job, capsys):
    prepare(job.config(FERRY / "rollouts.jsonl", "grpo"), None, show=True)
    shown, notices = capsys.readouterr()
    assert "32 groups" in shown and "A group of 4 rollouts" in shown and not notices
    assert "advantage 1.225; reward 1" in shown and "from pier nine.<|im_end|>⟧" in shown


def test_a_custom_loss_gets_columns_beside_every_kind_of_record(job, write):
    def columns(*records):
        examples = job.examples(write(*records), "custom", "loss.columns=[weight]")
        return [example.columns["weight"].tolist() for example in examples]

    chats = [{"prompt": "q", "completion": "a", "weight": weight} for weight in (0.5, 0.0, -2.0)]
    assert columns(*chats) == [[0.5], [0], [-2]]
    assert columns({"text": "The tide is out.", "weight": 3}) == [[3]]
    assert columns(PAIR | {"weight": 2}) == [[2, 2]]
    assert columns(PAIR | {"weight": [2, 1]}) == [[2, 1]]
    assert columns(GROUP | {"weight": [3, 2, 1]}) == [[3, 2, 1]]
    with pytest.raises(InputError, match=r"(line|row) \d: the record has no field 'weight'"):
        columns(PAIR)


def test_a_column_may_have_a_value_for_each_trained_token(job):
    record = {"input_ids": [9, 8, 7], "labels": [-100, 8, 7], "scale": [0.5, 2]}
    (example,) = job.examples([record], "custom", "loss.columns=[scale]")
    assert example.token_columns["scale"].tolist() == [0.5, 2]
    with pytest.raises(InputError, match="line 2: .* 1 value for 2 trained tokens"):
        job.examples([record, record | {"scale": [1]}], "custom", "loss.columns=[scale]")


def test_a_resume_sees_that_only_the_rewards_have_changed(job):
    first, second = (
        open_data(job.config([GROUP | {"rewards": rewards}], "grpo"), None)[0].fingerprint
        for rewards in ([1, 0, 0], [0, 1, 0])
    )
    assert first["data.path"] != second["data.path"]
