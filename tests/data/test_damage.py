"""A damaged or changed file gives the right data, other valid data or a clear error."""

import gzip
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zstandard

from tests.data import samples
from tests.data.samples import (
    call,
    chat,
    config_for,
    documents,
    epoch,
    jsonl,
    megatron,
    parquet,
)
from trainer.data.prepare import open_data, prepare
from trainer.data.store import arrays
from trainer.errors import InputError, RunError, StagewiseError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "data-v1"
CHATS = [
    chat("Is it é?", "<think>Hm.</think>Yes.", system="Be brief.") | {"label": True},
    {
        "messages": [*chat("Go.")["messages"], call("sow", '{"seed": 1}')],
        "tools": '[{"name": "s"}]',
    },
    {"instruction": "Add.", "input": "1 1", "output": "2", "history": [["a", "b"]]},
]
WITH_CALLS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %};{% endfor %}"
)
opened = partial(samples.opened, chat_template=WITH_CALLS)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def damaged(content, count):
    """Seeded cuts and changed bytes. Half of the new bytes are such as keep JSON valid."""
    rng = random.Random(len(content))
    for n in range(count):
        at = rng.randrange(len(content))
        byte = rng.choice(b'0129"[]{},:-. aefnt') if n % 2 else rng.randrange(256)
        yield content[:at] if n % 5 == 0 else content[:at] + bytes([byte]) + content[at + 1 :]


def outcomes(file, path, count, vocab=256):
    """The labels after each damage, where it is not refused."""
    found = []
    for content in damaged(file.read_bytes(), count):
        file.write_bytes(content)
        try:
            data = opened(path, vocab=vocab, seq_len=96 if vocab == 256 else 4)
            tokens, labels, _ = epoch(data)
        except InputError as error:
            assert file.stem.partition(".")[0] in str(error)
            continue
        assert tokens.min() >= 0 and max(tokens.max(), labels.max()) < vocab
        found.append(labels.tolist())
    assert len(found) < count, "no damage was noticed"
    return found


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "wrapped.json", "rows.parquet"])
def test_damaged_records(tmp_path, name):
    file = tmp_path / name
    if name.endswith(".json"):
        file.write_text(json.dumps({"data": CHATS} if "wrapped" in name else CHATS))
    else:
        (parquet if name.endswith(".parquet") else jsonl)(file, CHATS)
    assert outcomes(file, file, 120)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("rows.jsonl.gz", lambda data: gzip.compress(data, mtime=0)),
        ("rows.jsonl.zst", zstandard.ZstdCompressor(write_checksum=True).compress),
    ],
)
def test_damaged_compressed_records_are_never_misread(tmp_path, name, compress):
    plain, file = jsonl(tmp_path / "plain.jsonl", CHATS), tmp_path / name
    file.write_bytes(compress(plain.read_bytes()))
    right = epoch(opened(plain, seq_len=96)).labels.tolist()
    assert all(labels == right for labels in outcomes(file, file, 100))


@pytest.mark.parametrize("name", ["tokens.idx", "tokens.bin", "tokens.npy"])
def test_damaged_token_files_and_indexes(tmp_path, name):
    if name.endswith(".npy"):
        np.save(tmp_path / name, np.arange(20, dtype="<i2"))
    else:
        megatron(tmp_path / "tokens", [[[1, 2], [3]], [[4, 5, 6, 7]], [[8], [9, 10, 11, 12, 13]]])
    assert outcomes(tmp_path / name, tmp_path / name, 400, vocab=50)


def test_damaged_prepared_data_is_rebuilt(cache, capsys):
    mixture = [{"path": FIXTURE / f"{n}.jsonl", "weight": w} for n, w in (("text", 1), ("chat", 2))]
    config = config_for(mixture, seq_len=24, shuffle=True, seed=7)
    right = epoch(open_data(config, 256)[0])
    sound = {file: file.read_bytes() for file in cache.glob("*/*")}
    for file, content in sound.items():
        for wrong in [bytes(len(content)), *damaged(content, 25 if file.suffix == ".json" else 3)]:
            file.write_bytes(wrong)
            try:
                prepare(config, 256, show=True)
                assert np.array_equal(epoch(open_data(config, 256)[0]), right)
            except InputError as error:
                assert "has format" in str(error)
            shutil.rmtree(cache)
            for each, saved in sound.items():
                each.parent.mkdir(parents=True, exist_ok=True)
                each.write_bytes(saved)
    assert "was damaged, and has been prepared again" in capsys.readouterr().err


def test_a_zeroed_cache_is_seen_after_it_was_found_sound(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("trainer.data.store.cache._SETTLED_S", -1)
    file = jsonl(tmp_path / "a.jsonl", [{"text": "sound"}])
    assert documents(file) == documents(file) == ["sound"]
    (tokens,) = cache.glob("*/tokens.bin")
    tokens.write_bytes(bytes(5))
    assert documents(file) == ["sound"]


def rewrite(file):
    with file.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\7\0")


def replace(file):
    file.with_name("new").write_bytes(file.read_bytes())
    file.with_name("new").rename(file)


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
@pytest.mark.parametrize("change", [rewrite, replace, lambda f: os.truncate(f, 0), Path.unlink])
def test_a_token_file_that_changes_during_a_run_stops_it(tmp_path, name, change):
    megatron(tmp_path / "a", [[range(1, 9000)]])
    os.utime(tmp_path / name, (0, 0))
    data = opened(tmp_path / "a")
    (tmp_path / name).chmod(0o640)
    assert data.read(0, 1).tokens[0, :2].tolist() == [1, 2]
    change(tmp_path / name)
    with pytest.raises(StagewiseError, match=f"{name} (was changed|can no longer|is damaged)"):
        data.read(100, 1)


def test_a_run_outlives_its_cache_or_says_how_to_go_on(tmp_path, cache):
    file = jsonl(tmp_path / "a.jsonl", CHATS)
    right, data = epoch(opened(file)), opened(file)
    shutil.rmtree(cache)
    assert np.array_equal(epoch(data), right)
    arrays._opened.cache_clear()  # as in a mixture of very many sources
    with pytest.raises(RunError, match="prepared data .* Start the job again"):
        epoch(data)
    data = opened(file)
    os.truncate(next(cache.glob("*/tokens.bin")), 1)
    with pytest.raises(RunError, match="tokens.bin was changed or cut short"):
        epoch(data)
