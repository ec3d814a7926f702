"""What a record holds: a text, a chat, or a prompt with its completion."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from trainer.config.schema import DataConfig

MESSAGE_LIMIT = 1 << 16  # in one chat
CHAT_LIMIT = 1 << 22  # bytes of UTF-8; a chat is tokenized in one piece
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CHAT_FIELDS = ("messages", "conversations", "conversation")
# Under this key a message lists, by field, the characters that are trained otherwise than its role.
FLAGGED_PARTS = "flagged parts"
_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

Message = dict[str, Any]


class BadRecord(Exception):
    """Says what is wrong with a record and how to mend it. The reader adds file and line."""


class MissingField(BadRecord):
    """Says what a record lacks, as in "no field 'text'". The reader adds what it has."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any = None
    variables: dict[str, Any] | None = None  # further ones for the template
    null_content: bool = False  # whether a turn with only tool calls has None for its content


class Completion(NamedTuple):
    prompt: str
    completion: str


def check_length(messages: int = 0, utf8_bytes: int = 0) -> None:
    for size, limit, unit in (
        (messages, MESSAGE_LIMIT, "messages"),
        (utf8_bytes, CHAT_LIMIT, "bytes"),
    ):
        if size > limit:
            raise BadRecord(
                f"the chat is longer than the limit of {limit:,} {unit}. Split it into several."
            )


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"the text holds {text[error.start]!a}, which is half of a character. Remove it."
        ) from None
    return text


def check_text(text: str) -> None:
    """Refuse a chat's document that cannot be tokenized in one piece."""
    check_length(utf8_bytes=len(encodable(text).encode()))


def role_of(name: str) -> str | None:
    """Return the role as templates know it, or None if it is unknown."""
    role = _ROLES.get(plain(name), plain(name))
    return role if role in _KNOWN_ROLES else None


def named_columns(data: DataConfig) -> dict[str, str]:
    """Return the entries of `data.fields`, except those that switch a role off with null."""
    return {role: name for role, name in (data.fields or {}).items() if name is not None}


def is_used(name: str, data: DataConfig) -> bool:
    usual = (*CHAT_FIELDS, "prompt", "completion", "text", "system", "tools", "input_ids")
    return plain(name) in map(plain, (*usual, data.field or "", *named_columns(data).values()))


def content_of(record: Any, data: DataConfig) -> str | Chat | Completion:
    if isinstance(record, str) and data.format != "chat":
        return record
    if not isinstance(record, dict):
        raise BadRecord(f'{brief(record)} is not a record. Write objects, such as {{"text": …}}.')
    fields = with_plain_names(record)
    if data.field is not None:
        name = data.field if data.field in fields else plain(data.field)
        if name not in fields:
            raise MissingField(f"no field {data.field!r}")
        if data.format == "chat" or (data.format == "auto" and isinstance(fields[name], list)):
            return _chat(fields, fields[name])
        return _text(name, fields[name])
    if data.format != "text":
        for name in CHAT_FIELDS:
            if fields.get(name) is not None:
                return _chat(fields, fields[name])
        if "prompt" in fields and "completion" in fields:
            return _completion(fields)
    if data.format != "chat" and "text" in fields:
        return _text("text", fields["text"])
    if data.format != "text" and any(name in fields for name in CHAT_FIELDS):
        return Chat([])
    chat = "'messages', 'conversations', 'prompt' with 'completion', or 'instruction' with 'output'"
    wanted = {"text": "'text'", "chat": chat}.get(data.format, f"'text', 'input_ids', {chat}")
    raise MissingField(f"no field {wanted}")


def leaves(value: Any) -> Iterator[str]:
    """Yield the strings and numbers within a value."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves(inner)
    elif type(value) in (str, int, float):
        yield str(value)


def plain(name: str) -> str:
    return name.strip().lower()


def with_plain_names(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with each field under its lower-case name too."""
    if _are_plain(*record):
        return dict(record)
    return {plain(name): value for name, value in record.items()} | record


@lru_cache(maxsize=256)
def _are_plain(*names: str) -> bool:
    return all(plain(name) == name for name in names)


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:59]}…"


def parsed(value: Any, name: str) -> Any:
    """Tables often hold a nested value as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRecord(f"the field {name!r} holds {brief(value)}, not JSON. Mend it.") from None


def _text(name: str, value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise BadRecord(
            f"the field {name!r} holds {brief(value)}, not a string. "
            "Mend the record, or name another field with data.fields."
        )
    return value or ""


def _completion(fields: dict[str, Any]) -> Chat | Completion:
    prompt = fields["prompt"]
    completion = fields["completion"]
    if not isinstance(prompt, list):
        if not fields.get("system") and not fields.get("tools"):
            return Completion(_text("prompt", prompt), _text("completion", completion))
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": completion}]
    context = [{**_message(turn), "weight": 0} for turn in prompt]
    return _chat(fields, context + completion)


def _chat(fields: dict[str, Any], turns: Any) -> Chat:
    if turns is not None and not isinstance(turns, list):
        raise BadRecord(
            f"the chat is {brief(turns)}, not a list of messages. "
            'Write [{"role": "user", "content": …}, …].'
        )
    messages = [_message(turn) for turn in turns or []]
    system = fields.get("system")
    tools = fields.get("tools")
    if messages and messages[0]["role"] != "system" and system:
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, tools or None)


def is_plain_message(turn: Any) -> bool:
    """Whether a turn is only a usual role and a text, and so needs no rewriting. Most are."""
    is_short = isinstance(turn, dict) and len(turn) == 2
    return is_short and turn.get("role") in _KNOWN_ROLES and isinstance(turn.get("content"), str)


def _message(turn: Any) -> Message:
    if is_plain_message(turn):
        return dict(turn)
    fields = with_plain_names(turn) if isinstance(turn, dict) else {}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str) or not {"content", "value", "tool_calls"} & fields.keys():
        raise BadRecord(
            f"the message {brief(turn)} needs the fields 'role' and 'content', or 'from' and "
            "'value'. Mend the record."
        )
    if not role_of(role):
        raise BadRecord(
            f"a message has the unknown role {brief(role)}. Use system, user, assistant or tool."
        )
    content = fields.get("content", fields.get("value"))
    if content is not None and not isinstance(content, str):
        raise BadRecord(f"a message holds {brief(content)}, not text. Mend the record.")
    # Parquet gives every message every field, and templates test whether a field is there.
    message = {name: value for name, value in fields.items() if value not in (None, [])}
    return message | {"role": role_of(role), "content": content or ""}
