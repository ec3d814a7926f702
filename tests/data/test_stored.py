"""Checkpoints hold digests of these bytes, so none of them may change by accident."""

import json
import struct

import pytest

from tests.data.samples import chat, jsonl, opened
from trainer.data.records.ledger import Issue, Tally
from trainer.data.store import entries as stored


@pytest.fixture
def data(tmp_path):
    records = [chat("q", "a"), chat("q", "b") | {"label": False}, chat("only")]
    (tmp_path / "notes.txt").write_bytes("café\n".encode("cp1252"))
    sources = {jsonl(tmp_path / "chats.jsonl", records): 1, tmp_path / "notes.txt": 3}
    return opened(
        [{"path": path, "weight": w} for path, w in sources.items()], seq_len=24, encoding="cp1252"
    )


def test_the_arrays(data, cache):
    assert sorted((file.name, file.read_bytes()) for file in cache.glob("*/*.bin")) == [
        ("chats.bin", bytes(8)),
        ("document_tokens.bin", struct.pack("<q", 21)),
        ("edges.bin", struct.pack("<2q", 0, 1)),
        ("sizes.bin", struct.pack("<q", 21)),
        ("starts.bin", bytes(8)),
        ("starts.bin", bytes(8)),
        ("tokens.bin", "café\n".encode()),
        ("tokens.bin", b"user: q\nassistant: a\n"),
        ("trained.bin", bytes(19) + b"\1\1"),
    ]


def test_no_entry_of_another_reader_is_used(tmp_path, cache, monkeypatch):
    file = jsonl(tmp_path / "chats.jsonl", [chat("q", "a")])
    opened(file)
    entries = len(list(cache.glob("*/meta.json")))
    monkeypatch.setattr(stored, "READER_VERSION", stored.READER_VERSION + 1)
    opened(file)
    assert len(list(cache.glob("*/meta.json"))) == 2 * entries


def test_what_a_checkpoint_stores(data):
    found = dict(data.provenance)
    assert json.loads(found.pop("sources"))[1] == {
        "digest": "1456b4d5c8c498035a1442ee85c302e0",
        "content": "d75ed69906b52ee701bb886d483e118a",
        "tokens": 6,
        "count": 1,
        "files": [["notes.txt", 5]],
        "share": "3/4",
    }
    assert found == {
        "data.path": "f091076c6f73badf4ddfe22f58472927",
        "data.tokenizer": "bytes",
        "data.seq_len": "24",
        "data.shuffle": "false",
        "data.document_mask": "true",
        "data.eval_fraction": "0.0",
        "train.seed": "0",
        "reader": str(stored.READER_VERSION),
        "longest_document": "21",
        "templates": "e10808d43975dc400731053386849f86",
    }


def test_every_issue_has_a_stored_name_and_is_read_back():
    issues = {issue: Tally(n + 1, 0, "line 1") for n, issue in enumerate(Issue)}
    largest = stored.LargestToken(7, 1, "line 2")
    facts = stored.SourceFacts(True, False, True, 3, ["a note"], issues, [4, 5], largest, "error")
    written = json.loads(json.dumps(stored.write_facts(facts)))
    assert stored.read_facts(written) == facts
