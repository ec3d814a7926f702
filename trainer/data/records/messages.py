"""Rewrites the turns of a chat as the messages that templates read, and honours their flags."""

import json
import math
from contextlib import suppress
from typing import Any

from trainer.data.records import flags, parts
from trainer.data.records.fields import (
    CHAT_FIELDS,
    FLAGGED_PARTS,
    REASONING_FIELDS,
    BadRecord,
    Message,
    brief,
    check_length,
    is_plain_message,
    parsed,
    plain,
    role_of,
    with_plain_names,
)
from trainer.data.records.ledger import Issue, Ledger

CALLERS = ("function_call", "tool_call")
RESULTS = ("observation", "function_response", "tool_response")
_PARTIAL_FLAGS = ("train_detail", "training_detail")


def read_messages(turns: list[Any], padded: bool, ledger: Ledger) -> list[Any]:
    check_length(messages=len(turns))
    messages = []
    tool_names: dict[str, Any] = {}
    for turn in turns:
        if is_plain_message(turn) or not isinstance(turn, dict):
            messages.append(turn)  # `fields` refuses what is no object.
            continue
        message = _with_content(turn)
        flags.refuse_rewards(message)
        flags.refuse_media(message)
        if isinstance(message.get("content"), list):
            message["content"] = unpadded(message["content"]) if padded else message["content"]
            simple = map(filled_fields, parts.messages_of(message, tool_names))
            messages += [_message(one, padded, ledger) for one in simple]
        else:
            messages.append(_message(message, padded, ledger))
    check_length(messages=len(messages))
    return messages


def _with_content(turn: dict[str, Any]) -> Message:
    """Return the turn with what it says under `content`."""
    given = with_plain_names(turn)
    message = filled_fields(turn)
    message.pop(FLAGGED_PARTS, None)
    texts = ("content", "value", "text", "refusal", "parts")
    if any(name in given for name in (*texts, "function_call", *REASONING_FIELDS)):
        message["content"] = next((message[name] for name in texts if message.get(name)), "")
        if not isinstance(given.get("content", ""), str | list | None):
            message["content"] = given["content"]  # a number, say, which `fields` refuses
    if message.pop("parts", None) and "from" not in message:
        message.setdefault("role", "user")  # Gemini's default
    return message


def _message(message: Message, padded: bool, ledger: Ledger) -> Message:
    role = plain(str(message.get("role") or message.get("from")))
    if role in RESULTS:
        message["role"] = "tool"
    elif role in CALLERS:
        message |= {"role": "assistant", "function_call": message.get("content"), "content": ""}
    if message.get("function_call") and not message.get("tool_calls"):
        functions = _listed(parsed(message["function_call"], "function_call"))
        message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
    if calls := message.get("tool_calls"):
        calls = parsed(unpadded(calls) if padded else calls, "tool_calls")
        message["tool_calls"] = [_call(call, ledger) for call in _listed(calls)]
    if partial := next((name for name in _PARTIAL_FLAGS if message.get(name)), None):
        raise BadRecord(
            f"the field {partial!r} marks characters of a turn. Write the content as parts in its "
            'place: [{"type": "text", "text": …, "train": false}, …].'
        )
    wanted = flags.is_wanted(message)
    if role in CALLERS or role_of(role) == "assistant":
        if wanted is False:
            ledger.count(Issue.MARKED_TURN)
            message["weight"] = 0
        elif FLAGGED_PARTS in message:
            ledger.count(Issue.MARKED_PART)
        return message
    if wanted and FLAGGED_PARTS not in message and isinstance(message.get("content"), str):
        message[FLAGGED_PARTS] = {"content": [(0, len(message["content"]))]}
    if FLAGGED_PARTS in message:
        ledger.count(Issue.MARKED_CONTEXT)
    return message


def _call(call: Any, ledger: Ledger) -> Any:
    """Return the tool call, with its arguments as a mapping."""
    if not isinstance(call, dict) or not isinstance(call.get("function", {}), dict):
        raise BadRecord(
            f'the tool call {brief(call)} is not an object. Write {{"name": …, "arguments": …}}.'
        )
    if "function" in call:
        return call | {"function": _call(call["function"], ledger)}
    if "arguments" not in call:
        return call
    arguments = call["arguments"] or {}
    with suppress(ValueError):
        while isinstance(arguments, str):  # some files encode them twice
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        ledger.count(Issue.RAW_ARGUMENTS)
        return call
    return call | {"arguments": arguments}


def filled_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields that a table left empty: null, pandas' NaN, or a cell with no chat."""
    return {
        name: value
        for name, value in with_plain_names(record).items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
        if not (value == "" and plain(name) in CHAT_FIELDS)
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def unpadded(value: Any) -> Any:
    """Parquet gives each object the fields of all the others as nulls, and maps as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = {str(name): inner for name, inner in value}
    if isinstance(value, list):
        return [unpadded(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    return {name: unpadded(inner) for name, inner in value.items() if inner is not None}
