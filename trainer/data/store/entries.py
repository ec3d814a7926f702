"""The names under which prepared data is stored: its cache keys, and the facts in meta.json.

Every stored name is spelled out here, so renaming something in the code changes no file.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data.records.ledger import Issue, Tally

READER_VERSION = 7  # Raise it whenever the same files give other tokens than before.
PACKING_COUNTS = ("chats", "tokens", "trained", "truncated", "dropped")
_ISSUE_NAMES = {
    Issue.ANSWER: "ANSWER",
    Issue.REASONING: "REASONING",
    Issue.CALLS: "CALLS",
    Issue.ARGUMENTS: "ARGUMENTS",
    Issue.EMPTIED: "EMPTIED",
    Issue.SYSTEM: "SYSTEM",
    Issue.TOOLS: "TOOLS",
    Issue.DOCUMENTS: "DOCUMENTS",
    Issue.RESULTS: "RESULTS",
    Issue.RESULTS_TRAINED: "RESULTS_TRAINED",
    Issue.QUESTIONS: "QUESTIONS",
    Issue.EMPTY_TURN: "EMPTY_TURN",
    Issue.MARKED_RECORD: "MARKED_RECORD",
    Issue.MARKED_TURN: "MARKED_TURN",
    Issue.MARKED_PART: "MARKED_PART",
    Issue.MARKED_CONTEXT: "MARKED_CONTEXT",
    Issue.RAW_ARGUMENTS: "RAW_ARGUMENTS",
    Issue.NO_QUESTION: "NO_QUESTION",
    Issue.UNREAD: "UNREAD",
    Issue.ABSENT: "ABSENT",
}


class LargestToken(NamedTuple):
    """The largest id of a source, and the record in which it first occurs."""

    id: int
    file: int
    place: str


@dataclass(frozen=True)
class SourceFacts:
    """What was learned about a source while it was read."""

    is_chat: bool  # whether it has a mask, and its documents are packed whole
    is_pretokenized: bool
    has_chats: bool  # whether it teaches the model to end a turn, as rendered chats do too
    empty_records: int
    notes: list[str]
    issues: dict[Issue, Tally]
    documents_per_file: list[int]
    misfit: str = ""  # the error to give if `data.fields` fits no other source either


def write_facts(facts: SourceFacts) -> dict[str, Any]:
    return {
        "chat": facts.is_chat,
        "pretokenized": facts.is_pretokenized,
        "has_chats": facts.has_chats,
        "empty": facts.empty_records,
        "notes": facts.notes,
        "events": {
            _ISSUE_NAMES[issue]: {"count": tally.records, "first": [tally.file, tally.place]}
            for issue, tally in facts.issues.items()
        },
        "documents": facts.documents_per_file,
        **({"misfit": facts.misfit} if facts.misfit else {}),
    }


def read_facts(stored: dict[str, Any]) -> SourceFacts:
    events = stored["events"]
    return SourceFacts(
        is_chat=stored["chat"],
        is_pretokenized=stored["pretokenized"],
        has_chats=stored["has_chats"],
        empty_records=stored["empty"],
        notes=stored["notes"],
        issues={
            issue: Tally(events[name]["count"], *events[name]["first"])
            for issue, name in _ISSUE_NAMES.items()
            if name in events
        },
        documents_per_file=stored["documents"],
        misfit=stored.get("misfit", ""),
    )


def write_largest(token: LargestToken) -> dict[str, Any]:
    return {"largest": {"id": token.id, "file": token.file, "place": token.place}}


def read_largest(stored: dict[str, Any]) -> LargestToken:
    token = stored["largest"]
    return LargestToken(token["id"], token["file"], token["place"])


def digest_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def source_key(
    content: str, kinds: list[str], tokenizer: str, data: DataConfig, templates: dict[str, str]
) -> str:
    """Return the cache key of a tokenized source."""
    settings = (data.format, data.field, data.fields or None, data.eos_id)
    limits = (data.encoding, data.max_records)
    return digest_of(READER_VERSION, content, kinds, tokenizer, templates, settings, limits)


def packing_key(chats: str, seq_len: int, in_order: bool, low: int, high: int) -> str:
    return digest_of(READER_VERSION, "packing", chats, seq_len, in_order, low, high)
