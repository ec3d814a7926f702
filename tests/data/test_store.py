import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.data.samples import documents, jsonl, opened, trained_runs
from trainer.data.store import cache as store
from trainer.errors import InputError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "data-v1"


@pytest.fixture
def file(tmp_path):
    return jsonl(tmp_path / "a.jsonl", [{"text": "first", "other": "field"}])


def forbid(monkeypatch, target):
    monkeypatch.setattr(target, lambda *_: pytest.fail(f"{target} was called"))


def test_data_is_tokenized_once_wherever_it_lies(file, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SETTLED_S", -1)
    opened(file)
    forbid(monkeypatch, "trainer.data.store.cache.Writer")
    assert documents(shutil.copy(file, tmp_path / "b.jsonl")) == ["first"]
    forbid(monkeypatch, "hashlib.file_digest")
    assert documents(file, seed=3) == ["first"]


@pytest.mark.parametrize(("settled_s", "pause_s"), [(2, 0), (-1, 0.05)])
def test_an_edit_that_keeps_size_and_mtime_is_seen(file, monkeypatch, settled_s, pause_s):
    monkeypatch.setattr(store, "_SETTLED_S", settled_s)
    before = file.stat()
    assert documents(file) == ["first"] and documents(file, field="other") == ["field"]
    time.sleep(pause_s)
    file.write_text(file.read_text().replace("first", "again"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents(file) == ["again"]


def test_an_edit_while_tokenizing_is_not_cached(file, monkeypatch):
    append = store.Writer.append
    edit = lambda *args: (append(*args), file.write_text("{}"))  # noqa: E731
    monkeypatch.setattr(store.Writer, "append", edit)
    with pytest.raises(InputError, match="changed while it was read"):
        opened(file)


def test_concurrent_callers_build_once():
    builds = []

    def build(writer):
        builds.append(writer.append("numbers", [1, 2], "<i8"))
        time.sleep(0.1)
        return {}

    with ThreadPoolExecutor(4) as threads:
        entries = list(threads.map(lambda _: store.cached("key", build), range(4)))
    assert [entry.arrays["numbers"].read(0, 2).tolist() for entry in entries] == [[1, 2]] * 4
    assert len(builds) == 1


def test_a_killed_build_leaves_nothing_that_looks_whole(file, cache):
    script = (
        "import os, sys\n"
        "from tests.data.samples import opened\n"
        "from trainer.data.store import cache as store\n"
        "store.Writer.finish = lambda *_: os.kill(os.getpid(), 9)\n"
        "opened(sys.argv[1])"
    )
    killed = subprocess.run(
        [sys.executable, "-c", script, file], cwd=FIXTURE.parents[2], timeout=60
    )
    assert killed.returncode == -9
    assert list(cache.glob("*.partial/tokens.bin")) and not list(cache.glob("*/meta.json"))
    assert documents(file) == ["first"] and not list(cache.glob("*.partial"))


def test_a_damaged_entry_is_rebuilt_and_a_newer_one_refused(file, cache):
    opened(file)
    (meta,) = cache.glob("*/meta.json")
    meta.with_name("tokens.bin").write_bytes(b"x")
    assert documents(file) == ["first"]
    meta.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2.*Upgrade"):
        opened(file)


def test_a_cache_that_cannot_be_written_names_the_way_out(file, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE", str(file))
    with pytest.raises(InputError, match="Set STAGEWISE_CACHE"):
        opened(file)


def test_the_order_and_fingerprint_are_those_of_version_0_1_0():
    mixture = [{"path": FIXTURE / f"{n}.jsonl", "weight": w} for n, w in (("text", 1), ("chat", 2))]
    data = opened(mixture, seq_len=24, shuffle=True, seed=7)
    found = {"fingerprint": data.fingerprint, "trained": trained_runs(data.read(1000, 9))}
    assert found == json.loads((FIXTURE / "expected.json").read_text())
