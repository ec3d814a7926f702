"""Applies `data.fields`, and proposes it for a record whose fields have other names."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.config.keys import either, show
from trainer.config.overrides import quote
from trainer.config.schema import DataConfig
from trainer.data.records.demand import Demand
from trainer.data.records.fields import (
    CHAT_FIELDS,
    BadRecord,
    MissingField,
    brief,
    named_columns,
    plain,
    with_plain_names,
)
from trainer.data.records.flags import UnclearWeight
from trainer.data.records.layouts import (
    COMPLETIONS,
    OPTIONAL_ROLES,
    ROLLOUT_ROLES,
    looks_like_a_chat,
)
from trainer.data.records.ledger import Ledger
from trainer.data.records.pretokenized import is_list
from trainer.errors import InputError

Read = Callable[[Any, Ledger], Any]  # returns what a record holds

_OF_PAIRS = ("chosen", "rejected")
_OF_ROLLOUTS = (COMPLETIONS, "reward", *ROLLOUT_ROLES)
_OF_CHATS = ("messages", "prompt", "completion", "instruction", "output")
_CONTENT = ("text", *_OF_CHATS, *_OF_PAIRS, COMPLETIONS)
_USUAL: dict[str, tuple[str, ...]] = {role: (role,) for role in _CONTENT}
_USUAL |= {"messages": CHAT_FIELDS} | OPTIONAL_ROLES | ROLLOUT_ROLES
# The fields that would be read in place of a role, had the record them too.
_RIVALS = {
    "messages": (*CHAT_FIELDS, "prompt", "text"),
    "prompt": (*CHAT_FIELDS, "text"),
    "completion": (*CHAT_FIELDS, "text", COMPLETIONS),
    "instruction": (*CHAT_FIELDS, "text", "prompt"),
    "output": (*CHAT_FIELDS, "text", "completion"),
}
LIKELY_QUESTIONS = re.compile("prompt|question|instruction|query|problem|input|user|source")
LIKELY_ANSWERS = re.compile(
    "completion|answer|response|output|reply|solution|assistant|target|summary"
)
_IDS = re.compile(r"(.*[_ ])?(id|idx|index|uuid|url)")
_LONGEST_NAME = 200
_NEEDS_NO_QUOTES = re.compile(r"(?!(null|none|true|false|inf|nan)$)[a-z_]\w*", re.ASCII | re.I)


def check_roles(data: DataConfig, demand: Demand) -> None:
    if demand.needs_answers and data.field is not None:
        raise InputError(
            f"data.field={data.field} names one field, but this loss trains on {demand}. "
            "Name their columns with data.fields."
        )
    if not data.fields:
        return
    shown = f"data.fields={show(data.fields)}"
    roles = named_columns(data)
    if unknown := sorted(data.fields.keys() - _USUAL.keys()):
        raise InputError(
            f"{shown} has the unknown role {unknown[0]}. Write each entry as role:column, with "
            f"the role {either(_USUAL)}."
        )
    if roles.keys() & _CONTENT and data.field is not None:
        raise InputError(f"{shown} and data.field={data.field} both name fields. Leave one out.")
    if "images" in roles:
        raise InputError(
            f"{shown} names a column for images, which Stagewise cannot train on. "
            "To ignore such columns, write images:null."
        )
    for own, example, losses in (
        (_OF_PAIRS, "pair", "loss=dpo, loss=simpo or loss=reward"),
        (_OF_ROLLOUTS, "group", "loss=grpo"),
    ):
        if (named := sorted(roles.keys() & own)) and demand.example not in (example, "any"):
            raise InputError(
                f"{shown} names a column for {named[0]}, but this loss trains on {demand}. Use "
                f"{losses}. To ignore such columns, write {named[0]}:null."
            )
    if "text" in roles and len(roles) > 1:
        raise InputError(
            f"{shown} names both plain text and parts of a chat. Give text alone, or leave it out."
        )
    formats = ("auto", "text" if "text" in roles else "chat")
    if roles and data.format not in formats and not demand.needs_answers:
        raise InputError(f"{shown} does not go with data.format={data.format}. Leave that out.")


def absent(record: dict[str, Any], data: DataConfig) -> dict[str, str]:
    """Return the entries of `data.fields` whose column the record lacks."""
    names = set(map(plain, record))
    return {role: name for role, name in named_columns(data).items() if plain(name) not in names}


def renamed(record: dict[str, Any], data: DataConfig) -> dict[str, Any] | None:
    """Return the record with each column under its role, or None if it lacks the content that
    `data.fields` names. Then it may be of another source, with the usual names."""
    named = named_columns(data)
    lacking = absent(record, data)
    if lacking.keys() & set(_CONTENT):
        return None
    fields = with_plain_names(record)
    roles = {
        role: fields[name if name in fields else plain(name)]
        for role, name in named.items()
        if role not in lacking
    }
    if "text" in roles:
        return roles
    # A group may be named by a column that has a role of its own, such as the prompt.
    hidden = {plain(name) for role, name in named.items() if role != "group"}
    hidden.update(rival for role in roles for rival in (*_USUAL[role], *_RIVALS.get(role, ())))
    return hiding(record, hidden) | roles


def without(record: dict[str, Any], roles: Iterable[str]) -> dict[str, Any]:
    """Return the record without the fields that usually fill these roles."""
    return hiding(record, {name for role in roles for name in _USUAL[role]})


def hiding(record: dict[str, Any], hidden: set[str]) -> dict[str, Any]:
    """A `loss_mask` with a value for each token is no weight of the record, and so stays."""
    return {
        name: value
        for name, value in record.items()
        if plain(name) not in hidden or (plain(name) == "loss_mask" and is_list(value))
    }


def unnamed(
    record: Any, data: DataConfig, read: Read, roles: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Yield each of these roles that changes how the record is read, though `data.fields` leaves
    it out, with a sentence that says how to switch it off."""

    def outcome(fields: dict[str, Any]) -> Any:
        try:
            return read(fields, Ledger())
        except BadRecord as error:
            return MissingField if isinstance(error, MissingField) else error.args

    fields = dict(data.fields or {})
    for role in roles if isinstance(record, dict) else ():
        found = [n for n in record if plain(n) in _USUAL[role] and record[n] not in (None, "")]
        if role in fields or not found:
            continue
        if outcome(without(record, [role])) not in (outcome(record), MissingField):
            what = f"{' or '.join(map(brief, found))} is read as the role {role}"
            yield role, f"{what}. To leave it out, add: {override(fields | {role: None}, data)}"


def with_ways_out(error: BadRecord, record: Any, data: DataConfig, read: Read) -> BadRecord:
    """Add to a refusal the overrides that answer it."""
    ways = [way for _, way in unnamed(record, data, read, OPTIONAL_ROLES)]
    field = error.field if isinstance(error, UnclearWeight) else None
    if ways and field and field in map(plain, record):
        words = override((data.fields or {}) | {"weight": field}, data)
        ways.insert(0, f"If {field!r} is 1 for a good answer and 0 for a bad one, add: {words}")
    return BadRecord("\n  ".join([str(error), *ways]))


def missing(record: dict[str, Any], data: DataConfig, what: str, hint: str, ways: list[str]) -> str:
    """Say what the record lacks, what it has, and how it can be read: in one of the given `ways`,
    or else as a text or a chat."""
    if lacking := absent(record, data):
        what = f"no field {next(iter(lacking.values()))!r}, which data.fields names"
    there = ", ".join(map(brief, list(record)[:20])) or "none"
    if mended := _respelled(record, data):
        ways = [f"To correct the name, add: {override(mended, data)}"]
    ways = ways or [f"{purpose}, add: {words}" for purpose, words in _proposals(record, data)]
    advice = "".join(f"\n  {way}" for way in ways)
    advice = advice or " None of them holds text or a chat. Mend or remove the record."
    return f"the record has {what}. Its fields are: {there}.{hint}{advice}"


def _proposals(record: dict[str, Any], data: DataConfig) -> list[tuple[str, str]]:
    record = {name: value for name, value in record.items() if can_be_typed(name)}
    chats = [name for name, value in record.items() if looks_like_a_chat(value)]
    texts = [name for name, value in record.items() if isinstance(value, str)]
    texts = [name for name in texts if name not in chats and not _IDS.fullmatch(plain(name))]
    found = [("For chats", {"messages": name}) for name in chats[:1]]
    if len(texts) > 1:
        questions = [name for name in texts if LIKELY_QUESTIONS.search(plain(name))]
        answers = [name for name in texts if LIKELY_ANSWERS.search(plain(name))]
        longest = sorted(texts, key=lambda name: -len(record[name]))[:2]
        likely = [name for name in texts if name in longest]
        prompt = next(iter(questions or [name for name in likely if name not in answers] or likely))
        completion = next(name for name in (*answers, *likely) if name != prompt)
        found.append(("For questions and answers", {"prompt": prompt, "completion": completion}))
    if texts:
        found.append(("For plain text", {"text": max(texts, key=lambda n: len(record[n]))}))
    off = {role: None for role, name in (data.fields or {}).items() if name is None}
    return [(purpose, override(off | fields, data)) for purpose, fields in found]


def _respelled(record: dict[str, Any], data: DataConfig) -> dict[str, str | None] | None:
    """Return `data.fields` with the nearest name for each absent one, if each has a near one."""
    fields = dict(data.fields or {})
    lacking = absent(record, data)
    taken = set(map(plain, named_columns(data).values()))
    free = {plain(name): name for name in record if plain(name) not in taken}
    for role, name in lacking.items():
        if not (near := difflib.get_close_matches(plain(name), free, n=1, cutoff=0.7)):
            return None
        fields[role] = free.pop(near[0])
    return fields if lacking else None


def can_be_typed(name: str) -> bool:
    return name.isprintable() and 0 < len(name) <= _LONGEST_NAME


def override(fields: dict[str, str | None], data: DataConfig) -> str:
    """Return the words to add to the command, as a shell needs them."""
    entries = (f"{role}:{_quoted(name) if name else 'null'}" for role, name in fields.items())
    words = [f"data.fields={{{','.join(entries)}}}"]
    names_any = any(fields.get(role) for role in _CONTENT)
    if names_any and data.field is not None:
        words.append("data.field=null")
    if names_any and data.format not in ("auto", "text" if fields.get("text") else "chat"):
        words.append("data.format=auto")
    return " ".join(map(_for_a_shell, words))


def _for_a_shell(word: str) -> str:
    """Double quotes read better around single ones, but a shell still acts on some characters."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def _quoted(name: str) -> str:
    return name if _NEEDS_NO_QUOTES.fullmatch(name) else quote(name.replace("${", r"\${"))
