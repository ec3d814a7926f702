"""Users' caches and checkpoints hold these names and bytes, so none of them may change.

Only the keys of the cache and `reader` move, and only with `READER_VERSION`.
"""

import json
import struct

import pytest

from tests.data.samples import chat, jsonl, opened
from trainer.data import stored
from trainer.data.ledger import Issue, Tally

CHATS, TEXT = "39e08a953469e5ee7a9fe5f524125019", "509c7cbb2ed6517a15a6694616c50ee3"
PACKING = "edc34b300c951c9d7e5f3e3ecec2890b"


@pytest.fixture
def data(tmp_path):
    records = [chat("q", "a"), chat("q", "b") | {"label": False}, chat("only")]
    (tmp_path / "notes.txt").write_bytes("café\n".encode("cp1252"))
    sources = {jsonl(tmp_path / "chats.jsonl", records): 1, tmp_path / "notes.txt": 3}
    return opened([{"path": path, "weight": w} for path, w in sources.items()], seq_len=24)


def test_the_keys_and_the_arrays(data, cache):
    assert {str(file.relative_to(cache)): file.read_bytes() for file in cache.glob("*/*.bin")} == {
        f"{CHATS}/tokens.bin": b"user: q\nassistant: a\n",
        f"{CHATS}/starts.bin": bytes(8),
        f"{CHATS}/trained.bin": bytes(19) + b"\1\1",
        f"{TEXT}/tokens.bin": "café\n".encode(),
        f"{TEXT}/starts.bin": bytes(8),
        f"{PACKING}/chats.bin": bytes(8),
        f"{PACKING}/edges.bin": struct.pack("<2q", 0, 1),
    }


def test_meta_json(data, cache):
    expected = {
        "format": 1,
        "digest": "ec1fc65a3d4043e0555c3fe16655635a",
        "arrays": {
            "tokens": {"dtype": "u1", "length": 21},
            "starts": {"dtype": "<i8", "length": 1},
            "trained": {"dtype": "?", "length": 21},
        },
        "facts": {
            "chat": True,
            "eos_id": None,
            "empty": 1,
            "notes": [],
            "events": {"MARKED_RECORD": {"count": 1, "first": [0, "line 2"]}},
            "corrections": [
                "records and turns that are marked as not to be learned are not trained on"
            ],
            "documents": [1],
            "largest": {"id": 117, "file": 0, "place": "line 1"},
        },
        "checksum": "578f8d4c8c30157437c561e3dcc084e7",
    }
    assert (cache / CHATS / "meta.json").read_text() == json.dumps(expected, indent=2) + "\n"
    text, packing = (json.loads((cache / key / "meta.json").read_text()) for key in (TEXT, PACKING))
    assert text["checksum"] == "d6e776d3ed2491a8b552378b63dc236a"
    assert packing["facts"] == {
        "chats": 1,
        "tokens": 21,
        "trained": 2,
        "truncated": 0,
        "dropped": 0,
    }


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
        "reader": "4",
        "templates": "e10808d43975dc400731053386849f86",
    }


def test_every_issue_has_a_stored_name_and_is_read_back():
    issues = {issue: Tally(n + 1, 0, "line 1") for n, issue in enumerate(Issue)}
    facts = stored.SourceFacts(True, 2, 3, ["a note"], issues, ["a correction"], [4, 5], "an error")
    written = json.loads(json.dumps(stored.write_facts(facts)))
    assert stored.read_facts(written) == facts
    assert " ".join(written["events"]) == (
        "ANSWER REASONING CALLS ARGUMENTS EMPTIED SYSTEM TOOLS DOCUMENTS RESULTS RESULTS_TRAINED "
        "QUESTIONS EMPTY_TURN MARKED_RECORD MARKED_TURN MARKED_CONTEXT SECOND_SYSTEM "
        "RAW_ARGUMENTS NO_QUESTION FALSE_LABEL UNREAD ABSENT"
    )
