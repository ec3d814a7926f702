import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import chat, config_for, epoch, jsonl, opened, trained_runs
from trainer.data.order import order_key, shuffled
from trainer.data.prepare import open_data, prepare
from trainer.data.sequences import IGNORED
from trainer.errors import InputError


def counting(file, first, count):
    np.save(file, np.arange(first, first + count))
    return file


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 600), st.integers(0, 2**64))
def test_a_shuffle_is_a_permutation(length, seed):
    assert sorted(shuffled(n, length, order_key(seed)) for n in range(length)) == [*range(length)]


def test_each_epoch_covers_the_data_once_in_a_new_order(tmp_path):
    data = opened(counting(tmp_path / "a.npy", 0, 4001), seq_len=4, shuffle=True)
    orders = [data.read(n * 1000, 1000).tokens[:, 0] for n in (0, 1, 10**12)]
    for order, other in zip(orders, [*orders[1:], np.arange(1000)], strict=True):
        assert sorted(order) == [*range(0, 4000, 4)]
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.15


def test_a_sequence_depends_on_seed_and_position_alone(tmp_path):
    mixture = [
        {"path": counting(tmp_path / f"{n}.npy", n * 100, 50), "weight": n} for n in (1, 2, 4)
    ]
    first, again, other = (opened(mixture, seq_len=4, shuffle=True, seed=s) for s in (1, 1, 2))
    start = 10**15
    singly = [again.read(start + n, 1).tokens[0] for n in reversed(range(40))][::-1]
    assert np.array_equal(first.read(start, 40).tokens, singly)
    assert not np.array_equal(other.read(start, 40).tokens, singly)


def test_a_mixture_holds_its_weights_in_every_window(tmp_path):
    weights = [0.55, 0.25, 0, 0.19, 0.01]
    files = [counting(tmp_path / f"{n}.npy", n * 100, 21) for n in range(5)]
    mixture = [{"path": f, "weight": w} for f, w in zip(files, weights, strict=True)]
    firsts = opened(mixture, seq_len=2).read(10**14 + 7, 1000).tokens[:, 0]
    for n, weight in enumerate(weights):
        drawn = np.cumsum(firsts // 100 == n)
        assert np.abs(drawn - weight * np.arange(1, 1001)).max() < 2
        assert drawn[-1] == round(weight * 1000)
        assert (np.diff(firsts[firsts // 100 == n]) % 20 == 2).all()


def test_positions_and_labels_stop_at_documents(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("abc", "defg", "hi")])
    _, labels, positions = masked = epoch(opened(file, seq_len=5))
    assert positions.tolist() == [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]]
    assert trained_runs(masked) == ["bc", "ef", "g", "i"]
    assert labels[1, 3:].tolist() == [IGNORED] * 2
    plain = epoch(opened(file, seq_len=5, document_mask=False))
    assert plain.positions.tolist() == [[0, 1, 2, 3, 4]] * 2
    assert trained_runs(plain) == ["bcdef", "ghi"]


def test_data_shorter_than_a_sequence_is_padded(tmp_path):
    data = opened(counting(tmp_path / "a.npy", 1, 3), seq_len=4)
    assert data.epoch_length == 1
    assert data.read(0, 2).labels.tolist() == [[2, 3, IGNORED, IGNORED]] * 2


def test_the_sample_is_text_in_bytes():
    data, held_out = open_data(config_for(None), 256)
    assert held_out == {} and data.epoch_length > 1000
    assert "statement" in bytes(data.read(0, 1).tokens[0].tolist()).decode()


def halves(config):
    train, held_out = open_data(config, None)
    return train, held_out[""]


def test_a_held_out_fraction_is_whole_documents_in_a_fixed_order(tmp_path):
    texts = [f"-{n:03}-{'x' * (n % 7)}" for n in range(100)]
    file = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    train, held = halves(config_for(file, eval_fraction=0.1, seq_len=1000))
    kept, apart = trained_runs(epoch(train)), trained_runs(epoch(held))
    assert kept + apart == [text[1:] for text in texts] and 9 <= len(apart) <= 11
    one, two = (
        open_data(config_for(file, seed, eval_fraction=0.1, seq_len=4, shuffle=True), None)[1][""]
        for seed in (1, 2)
    )
    assert np.array_equal(epoch(one).tokens, two.read(two.epoch_length, two.epoch_length).tokens)


def test_held_out_tokens_and_chats_are_never_trained_on(tmp_path):
    file = counting(tmp_path / "a.npy", 1, 1000)
    train, held = halves(config_for(file, eval_fraction=0.2, seq_len=1))
    assert (epoch(train).labels.max(), epoch(held).tokens.min()) == (800, 801)
    file = jsonl(tmp_path / "a.jsonl", [chat("q", str(n)) for n in range(50)])
    sets = halves(config_for(file, eval_fraction=0.2, shuffle=True))
    kept, apart = (list(map(int, trained_runs(epoch(data)))) for data in sets)
    assert sorted(kept + apart) == [*range(50)] and len(apart) == 10


def test_a_held_out_file_is_left_out_of_its_folder(tmp_path, capsys):
    (tmp_path / "train.txt").write_text("-train")
    (tmp_path / "val.txt").write_text("-val")
    sets = halves(config_for(tmp_path, eval_path=tmp_path / "val.txt"))
    assert [trained_runs(epoch(data)) for data in sets] == [["train\n"], ["val\n"]]
    prepare(config_for(tmp_path, eval_path=tmp_path / "val.txt"), None)
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="Set only one"):
        opened(tmp_path, eval_path=tmp_path / "val.txt", eval_fraction=0.1)


@pytest.mark.parametrize(
    ("path", "eval_path", "trained", "held"),
    [
        ("a.txt", "a.txt", "a", "a"),
        (".", "*.txt", "ab", "ab"),
        (["a.txt", "b.txt"], "a.txt", "ab", "a"),
    ],
)
def test_evaluating_on_the_training_data_is_allowed_with_a_notice(
    tmp_path, monkeypatch, capsys, path, eval_path, trained, held
):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"-{name}")
    config = config_for(path, eval_path=eval_path)
    texts = ["".join(trained_runs(epoch(data))) for data in halves(config)]
    assert [text.replace("\n", "") for text in texts] == [trained, held]
    prepare(config, None)
    notice = capsys.readouterr().err
    assert "a.txt" in notice and "trained on too" in notice


@pytest.mark.parametrize("name", ["a.jsonl", "a.bin"])
def test_the_fingerprint_follows_content_and_settings_not_the_place(tmp_path, monkeypatch, name):
    file = tmp_path / name
    file.write_text('{"text": "some words"}')
    first = opened(file).fingerprint

    def changed(path, **data):
        return {
            key for key, value in opened(path, **data).fingerprint.items() if value != first[key]
        }

    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "another host"))
    assert changed(shutil.copy(file, tmp_path / f"copy of {name}")) == set()
    assert changed(file, seq_len=8) == {"data.seq_len"}
    assert changed(file, seed=8) == {"train.seed"}
    assert changed(file, shuffle=True) == {"data.shuffle"}
    assert changed(file, eval_fraction=0.5) == {"data.eval_fraction"}
    file.write_text('{"text": "some birds"}')
    assert changed(file) == {"data.path"}


def test_the_fingerprint_names_another_tokenizer(small):
    ours, other = opened(None).fingerprint, opened(None, tokenizer=small.folder).fingerprint
    assert ours["data.tokenizer"] != other["data.tokenizer"]


def test_prepare_marks_the_trained_tokens_and_counts_the_lost(tmp_path, capsys):
    chats = [chat("[b]q\x1b[0m", "fits"), chat("q", "x" * 99), chat("q" * 99, "late"), chat("q")]
    config = config_for(jsonl(tmp_path / "a.jsonl", chats), max_len=64)
    prepare(config, 256, show=True)
    shown, notices = capsys.readouterr()
    assert "| user: [b]q\\x1b[0m\n  | assistant: ⟦fits\n  | ⟧" in shown
    assert "2 chats in 2 sequences of 64" in shown and "1 truncated, 1 dropped" in shown
    assert "dropped 1 record with no answer" in notices and "truncated 1 chat" in notices
    prepare(config, 256)
    assert capsys.readouterr() == ("", notices)
