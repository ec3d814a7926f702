"""Records with `input_ids` are trained on as they stand."""

import pytest

from tests.data.samples import chat, config_for, documents, epoch, jsonl, opened, trained_runs
from trainer.data.prepare import open_data, prepare
from trainer.errors import InputError

IDS = [70_000, 11, 12, 13, 14]
MASK = [0, 0, 1, 0, 1]
LABELS = [-100, -100, 12, -100, 14]


def rows(file, **data):
    return [array.tolist() for array in epoch(opened(file, **data))]


@pytest.mark.parametrize(
    "targets",
    [
        {"labels": LABELS},
        {"loss_mask": MASK},
        {"completion_mask": [bool(flag) for flag in MASK]},
        {"assistant_masks": MASK, "text": "Not these words."},
        {"labels": [-100, 11, 12, -100, 14], "completion_mask": [0, 0, 1, 1, 1], **chat("q", "a")},
    ],
    ids=lambda targets: " ".join(targets),
)
def test_ids_are_packed_whole_with_their_targets(write, small, targets):
    record = {"input_ids": IDS, "attention_mask": [1] * 5, **targets}
    tokens, labels, positions = rows(write(record, record), tokenizer=small.folder, seq_len=10)
    assert tokens == [IDS * 2]
    assert labels == [[-100, 12, -100, 14, -100] * 2]
    assert positions == [[0, 1, 2, 3, 4] * 2]


@pytest.mark.parametrize(
    "layout",
    [
        {"seq_lengths": [1, 3, 2, 1], "attention_mask": [0, 1, 1, 1, 1, 1, 0]},
        {"position_ids": [1, 0, 1, 2, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 1, 1, 0]},
        {"attention_mask": [0, 1, 1, 1, 2, 2, 0]},
    ],
)
def test_padding_is_left_out_and_packed_documents_stay_apart(tmp_path, layout):
    ids = [9, 1, 2, 3, 4, 5, 9]
    file = jsonl(tmp_path / "a.jsonl", [{"input_ids": ids, "labels": ids, **layout}])
    assert rows(file, seq_len=5) == [[[1, 2, 3, 4, 5]], [[2, 3, -100, 5, -100]], [[0, 1, 2, 0, 1]]]


def test_bare_ids_are_joined_and_cut_like_text_with_nothing_added(write, small):
    file = write({"input_ids": [5, 1, 6, 7, 8]}, {"input_ids": [9, 10]})
    tokens, labels, _ = rows(file, tokenizer=small.folder, seq_len=3)
    assert tokens == [[5, 1, 6], [7, 8, 9]] and labels == [[1, 6, 7], [8, -100, 10]]
    assert rows(file, seq_len=6, eos_id=1)[2] == [[0, 1, 0, 1, 2, 0]]


def test_the_user_or_a_lack_of_targets_chooses_the_words_beside_the_ids(write):
    file = write({"text": "words", "input_ids": [97, 98], "labels": [-100, 98]})
    assert documents(file) == ["ab"]
    for keys in ({"format": "text"}, {"field": "text"}, {"fields": {"text": "text"}}):
        assert documents(file, **keys) == ["words"]
    file = write({"input_ids": [97, 98], **chat("q", "a")})
    assert documents(file) == ["user: q\nassistant: a\n"]
    assert documents(file, field="input_ids") == ["ab"]


def test_a_records_flags_and_its_mask_both_count(write):
    file = write(*({"input_ids": [1, 2, n], "loss_mask": [0, 0, 1], "keep": n % 2} for n in (3, 4)))
    assert trained_runs(epoch(opened(file, fields={"weight": "keep"})), list) == [[3]]
    assert trained_runs(epoch(opened(file, fields={"weight": None})), list) == [[3], [4]]


def test_held_out_records_are_not_trained_on(tmp_path):
    records = [{"input_ids": [1, n], "labels": [-100, n]} for n in range(20)]
    file = jsonl(tmp_path / "a.jsonl", records)
    train, held_out = open_data(config_for(file, eval_fraction=0.25), 20)
    trained, held = (trained_runs(epoch(data), sum) for data in (train, held_out[""]))
    assert len(held) == 5 and sorted(trained + held) == list(range(20))


def test_prepare_shows_the_targets_and_counts_records_without_any(tmp_path, small, capsys):
    ids = small.encode("the name is bound")
    answer = len(small.encode("the name is"))
    marked = {"input_ids": ids, "labels": [-100] * answer + ids[answer:]}
    file = jsonl(tmp_path / "a.jsonl", [marked, {"input_ids": [4, 5], "labels": [4, -100]}])
    prepare(config_for(file, tokenizer=small.folder), 400, show=True)
    shown, told = capsys.readouterr()
    assert "the name is⟦ bound⟧" in shown and "1 document in 1 sequence" in shown
    assert "dropped 1 record with no token to train on" in told
    prepare(config_for(file), 400, show=True)
    assert f" {ids[-1]} ⟧" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"labels": [2, 3, -100]}, "id 1 and the label 2.* Do not shift"),
        ({"labels": [1, 2]}, "'labels' has a length of 2"),
        ({"loss_mask": [0, 0.5, 1]}, "not a list of whole numbers"),
        ({"labels": None}, "'labels' is empty"),
        ({"loss_mask": ""}, "'loss_mask' is empty"),
        ({"loss_mask": [0, 2, 1]}, "Write 1 or 0"),
        ({"response_mask": [0, 1, 1]}, "rename it to 'loss_mask'"),
        ({"attention_mask": [1, 0, 1]}, "a 0 between tokens"),
        ({"position_ids": [0, 1, 1]}, "count up by one"),
        ({"seq_lengths": [2, 2]}, "does not add up"),
        ({"labels": [1, 2, 3], "advantages": [0, 1, -1]}, "only loss=grpo trains on rewards"),
        ({"labels": [1, 2, 3], "pixel_values": [[0.5]]}, "an image"),
        ({"input_ids": [1, -2, 3]}, "-2, which is no token"),
        ({"input_ids": [1, 2, 50]}, "the id 50, beyond the model's vocabulary of 50"),
        ({"input_ids": [[1], [2, 3]]}, "not a list of whole numbers"),
        ({"input_ids": [1, None]}, "not a list of whole numbers"),
        ({"input_ids": "[1 2 3]"}, "not JSON"),
        ({"input_ids": None, "text": "t", "labels": [-100, 2]}, "has no 'input_ids'"),
    ],
)
def test_ids_that_cannot_be_trained_as_they_stand_are_refused(tmp_path, more, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        opened(jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]} | more]), vocab=50)


def test_a_record_without_the_labels_of_its_neighbours_is_refused(tmp_path):
    records = [{"input_ids": [1, 2], "labels": [-100, 2]}, {"input_ids": [1, 2]}]
    with pytest.raises(InputError, match="line 2: input_ids with labels .* meet here"):
        opened(jsonl(tmp_path / "a.jsonl", records))
