"""Reads a message whose content is a list of parts, as OpenAI, Anthropic, Gemini and Bedrock write.

Each part becomes text, reasoning, a tool call or a tool's result, or else is refused.
"""

import json
import re
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from trainer.data.records.fields import (
    FLAGGED_PARTS,
    REASONING_FIELDS,
    BadRecord,
    Message,
    brief,
    plain,
    role_of,
)
from trainer.data.records.flags import is_wanted, media_error, refuse_rewards


class _Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()
    RESULT = auto()


# A part's type is its field `type`, or else the name of the field that holds it.
_KINDS = {
    **dict.fromkeys(("toolcall", "tooluse", "functioncall"), _Kind.CALL),
    **dict.fromkeys(("toolresult", "toolresponse", "functionresponse"), _Kind.RESULT),
    **dict.fromkeys(("reasoning", "reasoningcontent", "reasoningtext"), _Kind.REASONING),
    **dict.fromkeys(("thinking", "think"), _Kind.REASONING),
    **dict.fromkeys(("text", "inputtext", "outputtext", "refusal", "json"), _Kind.TEXT),
}
_MEDIA = re.compile("image|video|audio|document|file|inlinedata")
_TEXT_FIELDS = ("text", "value", "content", "reasoningtext")
_NO_CONTENT = {"cachepoint", "thoughtsignature"}  # They only instruct a vendor's server.


class _Part(NamedTuple):
    kind: _Kind
    value: Any  # a string, or the fields of a call or a result
    wanted: bool | None = None


def keyed(value: Any) -> dict[str, Any]:
    """Return an object's filled fields, with one name for `toolUseId` and `tool_use_id`."""
    fields = value.items() if isinstance(value, dict) else ()
    return {_key(name): inner for name, inner in fields if inner is not None}


def text_of(parts: Any, separator: str) -> str:
    """Join parts that may only be text, as those of a system prompt or of a tool's result."""
    texts = []
    for part in _parts(parts if isinstance(parts, list) else [parts]):
        if part.kind is not _Kind.TEXT or part.wanted:
            raise BadRecord(
                f"a system prompt or a tool's result holds {brief(parts)}, but its parts can only "
                "be text that is not trained on. Mend the record."
            )
        texts.append(part.value)
    return separator.join(texts)


def messages_of(message: Message, tool_names: dict[str, Any]) -> list[Message]:
    """Return the message with text for its content, and a message for each tool's result in it.

    `tool_names` gathers the name of each call in a chat by its id, since results give only that.
    """
    messages: list[Message] = []
    parts = _parts(message["content"])
    for are_results, run in groupby(parts, key=lambda part: part.kind is _Kind.RESULT):
        if are_results:
            messages += [_result(part, tool_names) for part in run]
        else:
            messages.append(_joined(message, list(run), tool_names))
    return messages or [message | {"content": ""}]


def _key(name: Any) -> str:
    return plain(str(name)).replace("_", "").replace("-", "")


def _parts(parts: list[Any]) -> list[_Part]:
    said = (part for part in parts if not (keyed(part) and keyed(part).keys() <= _NO_CONTENT))
    return [_Part(_Kind.TEXT, part) if isinstance(part, str) else _part(part) for part in said]


def _part(part: Any) -> _Part:
    fields = keyed(part)
    names = [_key(fields["type"])] if "type" in fields else list(fields)
    if any(map(_MEDIA.search, names)):
        raise media_error(f"the part {brief(part)}")
    name = next((name for name in _KINDS if name in names), None)
    if name is None:
        raise _unreadable(part)
    flags = {plain(name): value for name, value in part.items() if value is not None}
    refuse_rewards(flags)
    wanted = is_wanted(flags)
    kind = _Kind.REASONING if name == "text" and fields.get("thought") else _KINDS[name]
    if kind in (_Kind.CALL, _Kind.RESULT):
        return _Part(kind, fields | keyed(fields.get(name) or fields.get("function")), wanted)
    text = _as_json(fields.get(name)) if name == "json" else _text_in(fields, name)
    if text is None:
        raise _unreadable(part)
    return _Part(kind, text, wanted)


def _text_in(fields: dict[str, Any], name: str) -> str | None:
    value = next((fields[key] for key in (name, *_TEXT_FIELDS) if key in fields), None)
    if isinstance(value, dict):
        return _text_in(keyed(value), "text")
    if isinstance(value, list):
        return text_of(value, "")
    return value if isinstance(value, str) else None


def _unreadable(part: Any) -> BadRecord:
    return BadRecord(
        f"the part {brief(part)} is not readable text, reasoning, a tool call or a tool's result. "
        'Remove it, or write it as {"type": "text", "text": …}.'
    )


def _joined(message: Message, parts: list[_Part], tool_names: dict[str, Any]) -> Message:
    is_assistant = role_of(str(message.get("role") or message.get("from"))) == "assistant"
    texts = [part for part in parts if part.kind is _Kind.TEXT]
    thoughts = [part for part in parts if part.kind is _Kind.REASONING]
    calls = [part for part in parts if part.kind is _Kind.CALL]
    if not is_assistant and (thoughts or calls):
        raise BadRecord(
            "a turn that is not the assistant's holds reasoning or a tool call. Mend the record."
        )
    asked = is_wanted(message)
    if asked is False and any(part.wanted for part in parts):
        raise BadRecord(
            "a turn is marked as not to be learned, and one of its parts as to be learned. "
            "Remove the turn's flag, and mark each part."
        )
    if asked and not is_assistant:
        texts = [part._replace(wanted=part.wanted is not False) for part in texts]
    exception = not is_assistant  # the flag that makes a part differ from its role
    joined = dict(message)
    joined["content"], in_content = _concatenated(texts, "", exception)
    flagged = {"content": in_content}
    if thoughts:
        # Templates differ in the name under which they look for the reasoning.
        for name in REASONING_FIELDS:
            joined[name], flagged[name] = _concatenated(thoughts, "\n\n", exception)
    if calls:
        joined["tool_calls"] = [_call(part.value, tool_names) for part in calls]
    has_more = any(map(message.get, ("tool_calls", "function_call", *REASONING_FIELDS)))
    if all(part.wanted is False for part in parts) and not has_more:
        return joined | {"weight": 0}
    if asked is not False and any(part.wanted is False for part in calls):
        raise BadRecord(
            "a tool call is marked as not to be learned, but the rest of its turn is not. Mark "
            "the whole turn, or give the call a turn of its own."
        )
    return joined | {FLAGGED_PARTS: flagged} if any(flagged.values()) else joined


def _concatenated(
    parts: list[_Part], separator: str, flag: bool
) -> tuple[str, list[tuple[int, int]]]:
    """Return the parts' text, and the characters of those parts that have this flag."""
    ranges = []
    start = 0
    for part in parts:
        if part.wanted is flag and part.value:
            ranges.append((start, start + len(part.value)))
        start += len(part.value) + len(separator)
    return separator.join(part.value for part in parts), ranges


def _call_id(fields: dict[str, Any]) -> str | None:
    names = ("tooluseid", "toolcallid", "callid", "id")
    return next((str(fields[name]) for name in names if name in fields), None)


def _call(fields: dict[str, Any], tool_names: dict[str, Any]) -> dict[str, Any]:
    name = fields.get("name", fields.get("toolname"))
    if not name:
        raise BadRecord(f"the tool call {brief(fields)} has no 'name'. Mend the record.")
    names = ("input", "args", "arguments")
    arguments: Any = next((fields[key] for key in names if key in fields), {})
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if (call_id := _call_id(fields)) is None:
        return call
    tool_names[call_id] = name
    return {"id": call_id} | call


def _result(part: _Part, tool_names: dict[str, Any]) -> Message:
    fields = part.value
    names = ("content", "response", "output", "result", "text")
    said = next((fields[name] for name in names if name in fields), "")
    if isinstance(fields.get("content"), list):
        said = text_of(said, "\n")
    call_id = _call_id(fields)
    return {
        "role": "tool",
        "name": fields.get("name") or tool_names.get(call_id or ""),
        "tool_call_id": call_id,
        "content": said if isinstance(said, str) else _as_json(said),
        "weight": part.wanted,
    }


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
