"""The cache keys of prepared data, and the facts about a source that are stored with it."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data.limits import Limit
from trainer.data.records.ledger import Issue, Tally

READER_VERSION = 8  # Raise it whenever the same files give other tokens than before.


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
    largest: LargestToken
    misfit: str  # the error to give if `data.fields` fits no other source either
    unit: str | None = None  # pair or group, if each example is one, and so is a sequence
    columns: list[str] = field(default_factory=list)  # those that are stored


def write_facts(facts: SourceFacts) -> dict[str, Any]:
    issues = {issue.name: tally for issue, tally in facts.issues.items()}
    return vars(facts) | {"issues": issues}


def read_facts(stored: dict[str, Any]) -> SourceFacts:
    values = dict(stored)
    values["issues"] = {Issue[name]: Tally(*tally) for name, tally in stored["issues"].items()}
    values["largest"] = LargestToken(*stored["largest"])
    return SourceFacts(**values)


def digest_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def source_key(
    content: str,
    kinds: list[str],
    tokenizer: str,
    data: DataConfig,
    templates: dict[str, str],
    demand: Any,
) -> str:
    """Return the cache key of a tokenized source. `demand` is what the loss adds to that."""
    settings = (data.format, data.field, data.fields or None, data.eos_id)
    # The variables stay unsorted, because a template may print a mapping in its order.
    variables = json.dumps(data.chat_template_kwargs) if data.chat_template_kwargs else None
    chats = (data.turns, variables)
    limits = (data.encoding, data.max_records)
    # The facts are stored under their names in the code, so other names need another entry.
    names = ([fact.name for fact in fields(SourceFacts)], [issue.name for issue in Issue])
    reading = (settings, chats, limits, demand)
    return digest_of(READER_VERSION, names, content, kinds, tokenizer, templates, reading)


def packing_key(chats: str, seq_len: int, limit: Limit, in_order: bool, low: int, high: int) -> str:
    return digest_of(READER_VERSION, "packing", chats, seq_len, limit, in_order, low, high)
