"""Which files of a folder are read, and which held-out rows are evaluated."""

import os
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import chat, config_for, documents, epoch, jsonl, opened, trained_runs
from trainer.data import corpus
from trainer.data.peeking import peek_data
from trainer.data.prepare import open_data, prepare
from trainer.data.sampling import quotas, spread


def fill(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(folder / name, [{"text": name}])
    return folder


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("data/train-00000.jsonl", "data/validation-00000.jsonl", "data/test-00000.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl", "test/train_sized.jsonl"),
        ("wiki.Train.json", "wiki.valid.json", "wiki.test.json"),
    ],
)
def test_a_folder_gives_its_training_split(tmp_path, capsys, train, validation, test):
    fill(tmp_path, train, validation, test)
    assert documents(tmp_path) == [train]
    prepare(config_for(tmp_path), None)
    notice = capsys.readouterr().err
    assert "only one split" in notice and os.path.basename(test) in notice
    held_out = open_data(config_for(tmp_path, eval_path=tmp_path), None)[1][""]
    assert trained_runs(epoch(held_out)) == [validation[1:]]


def test_other_splits_are_read_where_they_are_asked_for(tmp_path, capsys):
    assert len(documents(fill(tmp_path / "a", "test.jsonl", "latest.jsonl"))) == 2
    folder = fill(tmp_path / "b", "train.jsonl", "test.jsonl", "contest.jsonl")
    assert documents(folder) == ["contest.jsonl", "train.jsonl"]
    assert len(documents([folder, folder / "test.jsonl"])) == 3
    prepare(config_for(folder / "*.jsonl"), None)
    assert "reads test.jsonl together with the training split" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ("training.md", "evaluation.md", "testing.rst"),
        ("training.md", "dev/setup.txt", "tests/notes.txt"),
        ("training/intro.md", "dev/intro.md"),
        ("train.txt", "test_plan.txt", "dev/main.txt"),
        ("how_to_train.jsonl", "unit_test.jsonl"),
        ("docs/train.jsonl", "src/test.jsonl"),
    ],
)
def test_ordinary_files_are_not_taken_for_splits(tmp_path, names):
    assert len(documents(fill(tmp_path, *names))) == len(names)


def test_splits_are_left_out_beside_ordinary_files(tmp_path):
    shards = ("train-00000-of-00002-9f2a.jsonl", "test-00000-of-00001-c3.jsonl")
    fill(tmp_path, *(f"{subset}/{name}" for subset in "ab" for name in shards), "dev/c.jsonl")
    assert documents(tmp_path) == [f"a/{shards[0]}", f"b/{shards[0]}", "dev/c.jsonl"]


def test_the_summary_names_files_and_tokens(tmp_path):
    fill(tmp_path, "one.jsonl", "two.jsonl")
    held = jsonl(tmp_path / "held.ndjson", [chat("q", "a")])
    train, evaluate = opened(tmp_path / "*.jsonl", eval_path=held).summary
    assert train.startswith("Training on") and "2 files: one.jsonl, two.jsonl): 18 tokens" in train
    assert evaluate.startswith("Evaluating on") and "2 of 21 tokens are trained" in evaluate


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "**", "*"])
def test_each_real_file_is_read_once(tmp_path, pattern):
    folder = fill(tmp_path / "data", "v3/a.jsonl", "v3/b.jsonl")
    fill(tmp_path, "elsewhere/c.jsonl", "not data.jsonl")
    for link, target in [("latest", "v3"), ("x", "../elsewhere"), ("v3/p", "."), ("v3/q", ".")]:
        (folder / link).symlink_to(target)
    (folder / "v3/up").symlink_to("../..")
    (folder / "v3/d.jsonl").symlink_to("a.jsonl")
    os.link(folder / "v3/b.jsonl", folder / "v3/e.jsonl")
    assert documents(folder / pattern) == ["v3/a.jsonl", "v3/b.jsonl", "elsewhere/c.jsonl"]


@pytest.mark.parametrize("pattern", ["", "**/*.json*", "*"])
@pytest.mark.parametrize("mark", ["resolved.yaml", "multirun.yaml"])
def test_a_run_folder_is_never_data(tmp_path, capsys, pattern, mark):
    fill(tmp_path, "a.jsonl", f"outputs/first/{mark}", "outputs/first/metrics.jsonl")
    fill(tmp_path, "outputs/first/checkpoints/step-1/manifest.json")
    assert documents(tmp_path / pattern) == ["a.jsonl"]
    prepare(config_for(tmp_path / pattern), None)
    assert "skipped first: what a run wrote is not data" in capsys.readouterr().err


def test_a_run_in_the_data_folder_itself_is_not_data(tmp_path):
    fill(tmp_path, "a.jsonl", "resolved.yaml", "metrics.jsonl", "checkpoints/step-1/manifest.json")
    assert documents(tmp_path) == documents(tmp_path / "*.jsonl") == ["a.jsonl"]


@pytest.mark.parametrize("kind", ["text", "chat", "tokens"])
def test_the_sample_reaches_every_held_out_file(tmp_path, kind):
    files = []
    for letter, count in (("A", 900), ("B", 1), ("C", 300)):
        if kind == "tokens":
            np.save(file := tmp_path / f"{letter}.npy", np.full(20 * count, ord(letter)))
        else:
            record = {"text": letter * 20} if kind == "text" else chat("q", letter * 9)
            file = jsonl(tmp_path / f"{letter}.jsonl", [record] * count)
        files.append(file)
    held_out = open_data(config_for(files[0], eval_path=files, seq_len=32), None)[1][""]
    sample = held_out.sample(17)
    rows = [set(labels.tolist()) for labels in epoch(sample).labels]
    a, b, c = (sum(ord(letter) in row for row in rows) for letter in "ABC")
    assert sample.epoch_length == 17 and b >= 1 and a in (12, 13) and c in (4, 5)
    assert np.array_equal(sample.read(5, 3).labels, epoch(held_out.sample(17)).labels[5:8])


def test_the_sample_follows_the_weights_and_repeats_no_row(tmp_path):
    mixture = []
    for n, (rows, weight) in enumerate([(500, 3), (500, 1), (2, 50)]):
        np.save(tmp_path / f"{n}.npy", np.arange(rows + 1) + 1000 * n)
        mixture.append({"path": tmp_path / f"{n}.npy", "weight": weight})
    held_out = open_data(config_for(None, eval_path=mixture, seq_len=1), None)[1][""]
    firsts = epoch(held_out.sample(42)).tokens[:, 0]
    assert np.bincount(firsts // 1000).tolist() == [30, 10, 2] and len(set(firsts)) == 42
    assert firsts[0] < 20 and firsts[29] > 480
    assert len(set(epoch(held_out.sample(10**9)).tokens[:, 0])) == 1002


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(1, 80))
def test_a_sample_is_distinct_rows_and_misses_no_file(sizes, count):
    edges = np.cumsum([0, *sizes]).tolist()
    files = [range(a, b) for a, b in zip(edges, edges[1:], strict=False)]
    (share,) = quotas([(edges[-1], Fraction(1))], count)
    rows = spread(edges[-1], share, files)
    assert len(set(rows)) == min(count, edges[-1]) and set(rows) <= set(range(edges[-1]))
    if count >= 2 * len(sizes):
        assert all(set(rows) & set(file) for file in files)


def test_a_peek_prepares_only_small_data(tmp_path, monkeypatch):
    config = config_for(fill(tmp_path, "a.jsonl"), seq_len=4)
    monkeypatch.setattr("trainer.data.store.cache._SETTLED_S", -1)
    with monkeypatch.context() as large:
        large.setattr(corpus, "_QUICK_BYTES", 0)
        assert peek_data(config, None) is None
    assert trained_runs(peek_data(config, None).read(0, 1)) == [".jso"]
    monkeypatch.setattr(corpus, "_QUICK_BYTES", 0)
    assert trained_runs(peek_data(config, None).read(0, 1)) == [".jso"]
    assert peek_data(config_for(tmp_path / "missing"), None) is None
