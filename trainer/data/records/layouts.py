"""Rewrites the layouts of other training tools into the few that `fields` reads.

A field that changes the meaning of a chat is honoured or refused here.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.records import flags, pretokenized, vendors
from trainer.data.records.fields import (
    CHAT_FIELDS,
    BadRecord,
    Chat,
    Completion,
    Message,
    brief,
    check_length,
    content_of,
    is_plain_message,
    is_used,
    leaves,
    named_columns,
    parsed,
    plain,
    role_of,
    with_plain_names,
)
from trainer.data.records.ledger import Issue, Ledger
from trainer.data.records.messages import CALLERS, RESULTS, filled_fields, read_messages, unpadded
from trainer.data.records.pretokenized import IDS, Tokens

Content = str | Chat | Completion | list[Tokens]

ANSWERS = ("completion", "output", "response")
_INPUTS = ("input", "context")
VARIABLES = ("chat_template_kwargs", "documents")
_GEMINI_CHAT = "contents"
COMPLETIONS = "completions"
PAIR_FIELDS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_COLUMNS = {"instruction", "question", "role", _GEMINI_CHAT, COMPLETIONS, *ANSWERS}
_COLUMNS.update(*PAIR_FIELDS)
# The roles that a chat can do without, and the fields that fill each unless `data.fields` names it.
OPTIONAL_ROLES = {
    "input": _INPUTS,
    "output": ("output", "response"),
    "tools": vendors.TOOL_FIELDS,
    "weight": (*flags.TRAIN_FLAGS, *flags.VERDICTS),
    "system": vendors.SYSTEM_FIELDS,
    **{name: (name,) for name in ("history", *VARIABLES)},
    "reward": flags.REWARDS,
    "images": flags.MEDIA,
}
# The same for what a rollout has beside its prompt and its answer.
ROLLOUT_ROLES = {
    "rewards": ("reward", "rewards"),
    "advantage": ("advantage", "advantages"),
    "group": ("group", "group_id"),
    "logprobs": ("logprobs",),
    "finish_reason": (
        *("finish_reason", "finish_reasons", "stop_reason", "stop_reasons"),
        *("truncated", "is_truncated"),
    ),
}


def is_read(column: str, data: DataConfig) -> bool:
    name = plain(column)
    if is_used(column, data) or name in _COLUMNS:
        return True
    if pretokenized.is_token_field(name) and may_hold_ids(data):
        return True
    # Columns of images are large, and plain text is read without them.
    is_text = data.format == "text" or "text" in named_columns(data)
    roles = () if is_text else OPTIONAL_ROLES.keys() - (data.fields or {}).keys()
    return any(name in OPTIONAL_ROLES[role] for role in roles)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = with_plain_names(value)
    role = fields.get("role") or fields.get("from")
    known = isinstance(role, str) and (role_of(role) or plain(role) in CALLERS + RESULTS)
    return bool(known) and not any(name in fields for name in (*CHAT_FIELDS, *ANSWERS))


def pair_fields(names: Collection[str]) -> tuple[str, str] | None:
    """Return the fields of a chosen and a rejected answer, if both are among these."""
    return next((both for both in PAIR_FIELDS if both[0] in names and both[1] in names), None)


def looks_like_a_chat(value: Any) -> bool:
    is_json = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"]""", value)
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return bool(is_json or has_objects) and all(
        re.search(rf"""['"]({names})['"]\s*:""", str(value), re.I)
        for names in ("role|from", "content|value|text|parts|tool_calls|function_call")
    )


def with_chats(row: dict[str, Any], data: DataConfig) -> dict[str, Any]:
    """Parse the cells of a table's row that may hold either text or messages."""
    either = (plain(data.field),) if data.field else ("prompt", "completion")
    return row | {
        name: parsed(cell, name) if cell else None
        for name, cell in row.items()
        if plain(name) in either and data.format != "text"
        if looks_like_a_chat(cell) or (data.field and not cell)
    }


def read_record(record: Any, data: DataConfig, padded: bool, ledger: Ledger) -> Content | None:
    """Return None for a record that is marked as not to be learned. Parquet is `padded`."""
    if isinstance(record, list) and record and is_message(record[0]):
        record = {"messages": record}
    if not isinstance(record, dict):
        return content_of(record, data)
    if _is_plain_chat(record, data):
        check_length(messages=len(record["messages"]))
        return Chat([*map(dict, record["messages"])])
    fields = filled_fields(record)
    if _is_pretokenized(fields, data):
        pretokenized.refuse_empty_targets(with_plain_names(record), fields)
        # A list under `loss_mask` marks tokens, and a single value the record.
        own = {name: value for name, value in fields.items() if not pretokenized.is_list(value)}
        return pretokenized.documents(fields) if is_learned(own, fields, data, ledger) else None
    fields |= _empty_halves(record, fields)
    if _GEMINI_CHAT in fields and _is_geminis(fields, data):
        fields["messages"] = fields[_GEMINI_CHAT]
    chats = _chat_fields(fields, data, ledger)
    if chats is None:
        if "text" in fields and not data.field:
            if fields.keys() & pretokenized.TARGETS and may_hold_ids(data):
                pretokenized.refuse_targets_without_ids(fields)
            return content_of(fields, data)
        no_chats = {name: None for name in record if plain(name) in CHAT_FIELDS}
        return content_of(record if data.field else record | no_chats, data)
    if not is_learned(fields, fields, data, ledger):
        return None
    for name, turns in chats.items():
        fields[name] = read_messages(turns, padded, ledger) if isinstance(turns, list) else turns
    for name in (*vendors.TOOL_FIELDS, *VARIABLES):
        if padded and name in fields:
            fields[name] = unpadded(fields[name])
    fields["tools"] = vendors.tool_definitions(fields)
    system = next((fields[name] for name in vendors.SYSTEM_FIELDS if fields.get(name)), "")
    fields["system"] = system = vendors.system_prompt(system)
    content = content_of(fields, data)
    if not isinstance(content, str) and (unread := _unread(fields, content)):
        if "prompt" in chats and "prompt" not in named_columns(data):
            raise _unread_question(unread)
        ledger.count(Issue.UNREAD)
    if not isinstance(content, Chat):
        return content
    if system and content.messages and system.strip() not in content.messages[0]["content"]:
        raise BadRecord(
            f"the chat starts with a system prompt, and the record has another, {brief(system)}. "
            "Remove one of the two."
        )
    return content._replace(variables=_variables(fields))


def _is_plain_chat(record: dict[str, Any], data: DataConfig) -> bool:
    """Whether the record has only plain messages to be read, as most chats do."""
    turns = record.get("messages")
    if not isinstance(turns, list) or data.fields or data.field or data.format == "text":
        return False
    has_more = any(is_read(name, data) for name in record if name != "messages")
    return not has_more and all(map(is_plain_message, turns))


def _names_content(data: DataConfig) -> bool:
    return bool(named_columns(data).keys() - OPTIONAL_ROLES.keys() - ROLLOUT_ROLES.keys())


def may_hold_ids(data: DataConfig) -> bool:
    """A user who names a format or a field with text has chosen that over the ids."""
    return data.format == "auto" and plain(data.field or IDS) == IDS and not _names_content(data)


def _is_pretokenized(fields: dict[str, Any], data: DataConfig) -> bool:
    if fields.get(IDS, "") == "" or not may_hold_ids(data):
        return False
    # Bare ids say no more than a text beside them, and less than a chat.
    names = fields.keys()
    has_pair = names & {"prompt", "instruction"} and names & ANSWERS
    is_spelled_out = has_pair or names & {"text", *CHAT_FIELDS}
    return bool(data.field) or pretokenized.has_targets(fields) or not is_spelled_out


def _is_geminis(fields: dict[str, Any], data: DataConfig) -> bool:
    """Search indexes keep plain text under the same name, so the value decides."""
    has_other = data.field or _names_content(data) or fields.keys() & CHAT_FIELDS
    return not has_other and looks_like_a_chat(fields[_GEMINI_CHAT])


def is_learned(
    own_flags: dict[str, Any], fields: dict[str, Any], data: DataConfig, ledger: Ledger
) -> bool:
    if flags.is_wanted(own_flags, masks=()) is False:
        ledger.count(Issue.MARKED_RECORD)
        return False
    if "weight" not in named_columns(data):  # If it is, the user has chosen the good answers.
        flags.refuse_rewards(fields)
    flags.refuse_media(fields)
    return True


def _empty_halves(record: dict[str, Any], fields: dict[str, Any]) -> dict[str, str]:
    """A question or an answer that is null beside the other half is an empty text."""
    columns = with_plain_names(record).keys()
    filled = fields.keys()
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
        if asked and plain(name) in (*ANSWERS, "answer", "chosen") and not has_question:
            ledger.count(Issue.NO_QUESTION)
        return {name: value} if is_chat else None
    if data.format == "text":
        return None
    answer = next((fields[name] for name in ANSWERS if name in fields), None)
    if name := next((name for name in CHAT_FIELDS if name in fields), ""):
        turns = parsed(fields[name], name)
        if isinstance(turns, list) and turns and _is_question(turns[-1]):
            _refuse_several_answers(fields)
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
    _refuse_several_answers(fields)
    if "instruction" in fields:
        return {"messages": _alpaca(fields, answer)} if answer is not None else None
    return None


def _prompt(fields: dict[str, Any], data: DataConfig) -> Any:
    """Join an input to the prompt, unless it is there already or `data.fields` passes it over."""
    prompt = fields["prompt"]
    roles = named_columns(data)
    for name in _INPUTS if "prompt" not in roles else roles.keys() & {"input"}:
        more = fields.get(name)
        if isinstance(prompt, str) and isinstance(more, str) and more.strip() not in prompt:
            prompt = "\n\n".join(filter(str.strip, (prompt, more)))
    return prompt


def _unread(fields: dict[str, Any], content: Chat | Completion) -> str | None:
    """Return a field that belongs to the question, and holds text that the chat does not."""
    said = content if isinstance(content, Completion) else [m["content"] for m in content.messages]
    for name in ("instruction", "history", *_INPUTS):
        text = next(leaves(fields.get(name)), "").strip()
        if text and all(text not in turn for turn in said):
            return name
    return None


def _unread_question(name: str) -> BadRecord:
    return BadRecord(
        f"the field {name!r} holds text that the prompt lacks, so the answer might be learned "
        "without a part of its question. Write it into the prompt. If the prompt is whole, add "
        "the entry prompt:prompt to data.fields, as in 'data.fields={prompt:prompt}'."
    )


def _is_question(turn: Any) -> bool:
    fields = filled_fields(turn) if isinstance(turn, dict) else {}
    return role_of(str(fields.get("role") or fields.get("from"))) == "user"


def _refuse_several_answers(fields: dict[str, Any]) -> None:
    if names := pair_fields(fields):
        raise BadRecord(
            "the record is a preference pair, for loss=dpo, loss=simpo or loss=reward. To train "
            f"on the chosen answers alone, add 'data.fields={{completion:{names[0]}}}', or if they "
            f"are whole chats, 'data.fields={{messages:{names[0]}}}'."
        )
    if COMPLETIONS in fields:
        raise BadRecord(
            f"the record has {COMPLETIONS!r}, so it is a group of rollouts, for loss=grpo. To "
            "train on them all alike, write each as a record with 'prompt' and 'completion'."
        )


def _alpaca(fields: dict[str, Any], answer: Any) -> list[Message]:
    asked = [fields["instruction"], *(fields.get(name) or "" for name in _INPUTS)]
    history = parsed(fields.get("history") or [], "history")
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


def _variables(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return what the record gives the template beside its messages and tools."""
    variables = parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRecord(
            f"the field 'chat_template_kwargs' holds {brief(variables)}, not an object. Mend it."
        )
    if fields.get("documents"):
        variables = variables | {"documents": fields["documents"]}
        with suppress(BadRecord):
            variables["documents"] = parsed(fields["documents"], "documents")
    return variables or None
