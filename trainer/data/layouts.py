"""Rewrites the layouts of other training tools into the few that `fields` reads.

A field that changes the meaning of a chat is honoured or refused here.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.fields import (
    CHAT_FIELDS,
    REASONING_FIELDS,
    BadRecord,
    Chat,
    Message,
    Pair,
    brief,
    check_length,
    content_of,
    is_used,
    leaves,
    named_columns,
    plain,
    role_of,
    with_plain_names,
)
from trainer.data.ledger import Issue, Ledger

_CALLERS = ("function_call", "tool_call")
_RESULTS = ("observation", "function_response", "tool_response")
_ANSWERS = ("completion", "output", "response")
_TRAIN_FLAGS = ("weight", "train", "training", "loss", "loss_mask", "loss_scale")
_MASK_FLAGS = ("mask", "masked")
_INPUTS = ("input", "context")
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_VARIABLES = ("chat_template_kwargs", "documents")
_COLUMNS = {
    *("instruction", "input", "context", "history", "question", "chosen", "rejected"),
    *("functions", "role", "label", "kto_tag", *_ANSWERS, *_TRAIN_FLAGS, *_VARIABLES),
}
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "0": False, "0.0": False}
# The roles that a chat can do without, and the fields that fill each unless `data.fields` names it.
OPTIONAL_ROLES = {
    "input": _INPUTS,
    "output": ("output", "response"),
    "tools": ("tools", "functions"),
    "weight": (*_TRAIN_FLAGS, "label", "kto_tag"),
    **{name: (name,) for name in ("system", "history", *_VARIABLES)},
}


def is_read(column: str, data: DataConfig) -> bool:
    return is_used(column, data) or plain(column) in _COLUMNS


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = with_plain_names(value)
    role = fields.get("role") or fields.get("from")
    known = isinstance(role, str) and (role_of(role) or plain(role) in _CALLERS + _RESULTS)
    return bool(known) and not any(name in fields for name in (*CHAT_FIELDS, *_ANSWERS))


def looks_like_a_chat(value: Any) -> bool:
    is_json = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"]""", value)
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return bool(is_json or has_objects) and all(
        re.search(rf"""['"]({names})['"]\s*:""", str(value), re.I)
        for names in ("role|from", "content|value|text|tool_calls|function_call")
    )


def with_chats(row: dict[str, Any], data: DataConfig) -> dict[str, Any]:
    """Parse the cells of a table's row that may hold either text or messages."""
    either = (plain(data.field),) if data.field else ("prompt", "completion")
    return row | {
        name: _parsed(cell, name) if cell else None
        for name, cell in row.items()
        if plain(name) in either and data.format != "text"
        if looks_like_a_chat(cell) or (data.field and not cell)
    }


def read_record(
    record: Any, data: DataConfig, padded: bool, ledger: Ledger
) -> str | Chat | Pair | None:
    """Return None for a chat that is marked as not to be learned. Parquet is `padded`."""
    if isinstance(record, list) and record and is_message(record[0]):
        record = {"messages": record}
    if not isinstance(record, dict):
        return content_of(record, data)
    fields = _filled(record)
    fields |= _empty_halves(record, fields)
    chats = _chat_fields(fields, data, ledger)
    if chats is None:
        if "text" in fields and not data.field:
            return content_of(fields, data)
        no_chats = {name: None for name in record if plain(name) in CHAT_FIELDS}
        return content_of(record if data.field else record | no_chats, data)
    if _unwanted(fields, (), ledger):
        ledger.count(Issue.MARKED_RECORD)
        return None
    for name, turns in chats.items():
        if isinstance(turns, list):
            check_length(messages=len(turns))
            turns = [_message(turn, padded, ledger) for turn in turns]
        fields[name] = turns
    if "functions" in fields and not fields.get("tools"):
        fields["tools"] = fields["functions"]
    for name in ("tools", *_VARIABLES):
        if padded and name in fields:
            fields[name] = _unpadded(fields[name])
    content = content_of(fields, data)
    if not isinstance(content, str) and _has_unread(fields, content):
        ledger.count(Issue.UNREAD)
    if not isinstance(content, Chat):
        return content
    system = fields.get("system")
    if system and content.messages and content.messages[0]["content"] != system:
        ledger.count(Issue.SECOND_SYSTEM)
    return content._replace(variables=_variables(fields))


def _filled(record: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields that a table left empty: null, pandas' NaN, or a cell with no chat."""
    return {
        name: value
        for name, value in with_plain_names(record).items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
        if not (value == "" and plain(name) in CHAT_FIELDS)
    }


def _empty_halves(record: dict[str, Any], fields: dict[str, Any]) -> dict[str, str]:
    """A question or an answer that is null beside the other half is an empty text."""
    columns, filled = with_plain_names(record).keys(), fields.keys()
    for pair in (("prompt", "completion"), ("instruction", "output")):
        if columns >= set(pair) and len(absent := set(pair) - filled) == 1:
            is_other_layout = filled & {*CHAT_FIELDS, "text", "response", "chosen"}
            return {} if is_other_layout else dict.fromkeys(absent, "")
    return {}


def _chat_fields(fields: dict[str, Any], data: DataConfig, ledger: Ledger) -> dict[str, Any] | None:
    """Return the fields that hold the chat, in a layout that `fields` reads, or None for text."""
    if data.field is not None:
        name = data.field if data.field in fields else plain(data.field)
        value = fields.get(name)
        is_chat = isinstance(value, list) and data.format != "text"
        has_question = is_chat and len(value or ()) > 1
        asked = any(fields.get(question) for question in ("instruction", "prompt", "question"))
        if asked and plain(name) in (*_ANSWERS, "answer", "chosen") and not has_question:
            ledger.count(Issue.NO_QUESTION)
        return {name: value} if is_chat else None
    if data.format == "text":
        return None
    answer = next((fields[name] for name in _ANSWERS if name in fields), None)
    is_preference = "chosen" in fields and "rejected" in fields
    if name := next((name for name in CHAT_FIELDS if name in fields), ""):
        turns = _parsed(fields[name], name)
        if isinstance(turns, list) and turns and _is_question(turns[-1]):
            if is_preference:
                raise _preference_pair()
            if answer and isinstance(answer, str):
                turns = [*turns, {"role": "assistant", "content": answer}]
        return {name: turns}
    if "prompt" in fields and "completion" in fields:
        return {"prompt": _prompt(fields, data), "completion": fields["completion"]}
    if "text" in fields and data.format != "chat":
        if "role" in fields and is_message(fields):
            raise BadRecord(
                "the record has a 'role', so it is one message and not a chat. Write each chat as "
                '{"messages": […]}, or set data.field=text to train on plain text.'
            )
        return None
    if is_preference:
        raise _preference_pair()
    if "instruction" in fields:
        return {"messages": _alpaca(fields, answer)} if answer is not None else None
    return None


def _prompt(fields: dict[str, Any], data: DataConfig) -> Any:
    """Join an input to the prompt, unless it is there already or `data.fields` passes it over."""
    prompt, roles = fields["prompt"], named_columns(data)
    for name in _INPUTS if "prompt" not in roles else roles.keys() & {"input"}:
        more = fields.get(name)
        if isinstance(prompt, str) and isinstance(more, str) and more.strip() not in prompt:
            prompt = "\n\n".join(filter(str.strip, (prompt, more)))
    return prompt


def _has_unread(fields: dict[str, Any], content: Chat | Pair) -> bool:
    """Whether a field that belongs to the question holds text that the chat does not."""
    texts = [next(leaves(fields.get(name)), "") for name in ("instruction", "history", *_INPUTS)]
    said = content if isinstance(content, Pair) else [m["content"] for m in content.messages]
    return any(all(text.strip() not in turn for turn in said) for text in texts if text)


def _is_question(turn: Any) -> bool:
    fields = _filled(turn) if isinstance(turn, dict) else {}
    return role_of(str(fields.get("role") or fields.get("from"))) == "user"


def _preference_pair() -> BadRecord:
    return BadRecord(
        "the record is a preference pair ('chosen' and 'rejected'), and Stagewise has no "
        "preference loss. To train on the chosen answers, write each with its question as "
        "'prompt' and 'completion', or as 'messages'."
    )


def _alpaca(fields: dict[str, Any], answer: Any) -> list[Message]:
    asked = [fields["instruction"], *(fields.get(name) or "" for name in _INPUTS)]
    history = _parsed(fields.get("history") or [], "history")
    if not all(isinstance(text, str) for text in (*asked, answer)):
        raise BadRecord("'instruction', 'input' and 'output' must be strings. Mend the record.")
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise BadRecord(
            f"the field 'history' holds {brief(history)}. Write [[question, answer], …]."
        )
    return [
        {"role": role, "content": text}
        for exchange in [*history, ["\n\n".join(filter(str.strip, asked)), answer]]
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _unwanted(fields: dict[str, Any], masks: tuple[str, ...], ledger: Ledger) -> bool:
    """Whether a flag says that the record or turn is not to be learned."""
    # Any label but the boolean may be a class, as 0 and "no" often are.
    unwanted = fields.get("label") is False or _truth(fields.get("kto_tag")) is False
    if not unwanted and _truth(fields.get("label")) is False:
        ledger.count(Issue.FALSE_LABEL)
    for name in (*_TRAIN_FLAGS, *masks):
        if fields.get(name, "") != "":  # as an empty cell is
            if (truth := _truth(fields[name])) is None:
                raise BadRecord(
                    f"the field {name!r} holds {brief(fields[name])}, but a turn is either trained "
                    "on or not. Write 1 or 0, or true or false, or remove the field."
                )
            unwanted |= truth == (name in masks)
    return unwanted


def _truth(value: Any) -> bool | None:
    return _TRUTH.get(plain(str(value)))


def _message(turn: Any, padded: bool, ledger: Ledger) -> Any:
    if not isinstance(turn, dict):
        return turn
    given, message = with_plain_names(turn), _filled(turn)
    role = plain(str(message.get("role") or message.get("from")))
    texts = ("content", "value", "text", "refusal")
    if any(name in given for name in (*texts, "function_call", *REASONING_FIELDS)):
        message["content"] = next((message[name] for name in texts if message.get(name)), "")
        if not isinstance(given.get("content", ""), str | list | None):
            message["content"] = given["content"]  # a number, say, which `fields` refuses
    if role in _RESULTS:
        message["role"] = "tool"
    elif role in _CALLERS:
        message |= {"role": "assistant", "function_call": message.get("content"), "content": ""}
    if message.get("function_call") and not message.get("tool_calls"):
        functions = _listed(_parsed(message["function_call"], "function_call"))
        message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
    if calls := message.get("tool_calls"):
        calls = _parsed(_unpadded(calls) if padded else calls, "tool_calls")
        message["tool_calls"] = [_call(call, ledger) for call in _listed(calls)]
    if partial := next((name for name in _PARTIAL_FLAGS if message.get(name)), None):
        raise BadRecord(
            f"the field {partial!r} marks a part of a turn, but turns are trained whole. Remove it."
        )
    is_assistant = role in _CALLERS or role_of(role) == "assistant"
    if _unwanted(message, _MASK_FLAGS, ledger):
        if is_assistant:
            ledger.count(Issue.MARKED_TURN)
            message["weight"] = 0
    elif not is_assistant and any(name in message for name in _TRAIN_FLAGS):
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


def _variables(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return what the record gives the template beside its messages and tools."""
    variables = _parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRecord(
            f"the field 'chat_template_kwargs' holds {brief(variables)}, not an object. Mend it."
        )
    if fields.get("documents"):
        variables = variables | {"documents": fields["documents"]}
        with suppress(BadRecord):
            variables["documents"] = _parsed(fields["documents"], "documents")
    return variables or None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any, name: str) -> Any:
    """Tables often hold a nested value as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRecord(f"the field {name!r} holds {brief(value)}, not JSON. Mend it.") from None


def _unpadded(value: Any) -> Any:
    """Parquet gives each object the fields of all the others as nulls, and maps as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = {str(name): inner for name, inner in value}
    if isinstance(value, list):
        return [_unpadded(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    return {name: _unpadded(inner) for name, inner in value.items() if inner is not None}
