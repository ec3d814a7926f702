"""Named held-out sets, and held-out data without the training data."""

from dataclasses import replace

import pytest

from tests.data.samples import chat, config_for, epoch, jsonl, trained_runs
from trainer.data.prepare import open_data, open_held_out, prepare
from trainer.data.sources.paths import local_files, located
from trainer.errors import InputError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        jsonl(tmp_path / f"{name}.jsonl", [{"text": f"-{name}"}])
    jsonl(tmp_path / "chat.ndjson", [chat("q", "yes")])


def texts(sets):
    return {name: trained_runs(epoch(data)) for name, data in sets.items()}


def test_each_named_set_stands_alone_and_is_left_out_of_training(capsys):
    mixture = [{"path": f"{name}.jsonl", "weight": 1} for name in "bc"]
    config = config_for("*.jsonl", eval_path={"web": mixture, "talk": "chat.ndjson"})
    train, sets = open_data(config, None)
    assert trained_runs(epoch(train)) == ["a"]
    assert list(texts(sets).items()) == [("web", ["b", "c"]), ("talk", ["yes\n"])]
    assert train.summary[-1].startswith("Evaluating on 1 of 1 sequence from data.eval_path.talk=")
    prepare(config, None, show=True)
    assert "data.eval_path.talk=chat.ndjson (1 file" in capsys.readouterr().out
    prepare(config_for("b.jsonl", eval_path={"web": mixture}), None)
    assert "so eval/web/loss shows what the model memorises" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["b.jsonl", {"path": "b.jsonl", "weight": 1}, {"x": "b.jsonl"}])
@pytest.mark.parametrize("training", [{"path": "gone"}, {"path": None, "dataset": "./gone"}])
def test_held_out_data_needs_no_training_data(tmp_path, value, training):
    config = config_for(**training, eval_path=value)
    prepare(config, None, trains=False)
    assert list(texts(open_held_out(config, None)).values()) == [["b"]]
    assert local_files(located(config.data), trains=False) == [tmp_path / "b.jsonl"]
    assert local_files(located(config.data), missing_ok=True) == [tmp_path / "b.jsonl"]
    with pytest.raises(InputError, match="gone"):
        local_files(config.data)


def test_a_share_of_the_training_data_has_no_name():
    config = config_for("*.jsonl", eval_fraction=0.34)
    assert texts(open_held_out(config, None)) == texts(open_data(config, None)[1]) == {"": ["c"]}
    assert open_held_out(config_for("gone"), None) == {}


@pytest.mark.parametrize(("value", "message"), [("gone", "matches no file"), (None, "is not a")])
def test_an_error_names_the_set(value, message):
    with pytest.raises(InputError, match=f"data.eval_path.code=.* {message}"):
        prepare(config_for("a.jsonl", eval_path={"web": "b.jsonl", "code": value}), None)


@pytest.mark.parametrize(
    ("batches", "run_batch_size", "count"), [(None, None, 128), (3, None, 12), (3, 500, 1300)]
)
def test_the_summary_counts_the_sample(tmp_path, batches, run_batch_size, count):
    jsonl(tmp_path / "long.jsonl", [{"text": "x" * 2601}])
    config = config_for("a.jsonl", eval_path="long.jsonl", seq_len=2)
    config = replace(config, train=replace(config.train, eval_batches=batches, global_batch_size=4))
    (line,) = open_held_out(config, None, run_batch_size)[""].summary
    assert line.startswith(f"Evaluating on {count:,} of 1,300 sequences from data.eval_path=")
    assert ("train.eval_batches" in line) == (count < 1300)
    assert run_batch_size or open_data(config, None)[0].summary[-1] == line
