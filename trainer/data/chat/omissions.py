"""Compares a chat with its rendering, to find what the chat template left out."""

import re
from collections import Counter
from typing import Any

from trainer.data.records.fields import REASONING_FIELDS, Chat, Message, leaves
from trainer.data.records.ledger import Issue

Part = tuple[Issue, str]  # a piece of text, and what to report if it is missing

_THINK_TAG = re.compile(r"</?think>")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-f]{4})|[nrtbf])")
_WORD = re.compile(r"[^\W_]+")
_MOST_SEARCHES = 32  # each scans the whole text, so further parts are compared by their words
_CONTEXT = dict.fromkeys(("tool", "function", "ipython"), Issue.RESULTS) | {"user": Issue.QUESTIONS}


def target_parts(message: Message) -> list[Part]:
    """All that the assistant says in one turn."""
    thoughts, _, answer = message["content"].rpartition("</think>")
    fields = dict.fromkeys(text for name in REASONING_FIELDS for text in leaves(message.get(name)))
    parts = [(Issue.REASONING, text) for text in (*fields, *_THINK_TAG.split(thoughts))]
    parts += [(Issue.ANSWER, text) for text in _THINK_TAG.split(answer)]
    return _stripped(parts + _call_parts(message))


def context_parts(messages: list[Message]) -> list[Part]:
    """What the user and the tools say, and the calls that the tools answer."""
    parts: list[Part] = []
    for message in messages:
        role = message["role"]
        parts += (
            [(_CONTEXT[role], message["content"])] if role in _CONTEXT else _call_parts(message)
        )
    return _stripped(parts)


def _call_parts(message: Message) -> list[Part]:
    parts = []
    for function in map(function_of, message.get("tool_calls") or ()):
        parts.append((Issue.CALLS, str(function.get("name", ""))))
        parts += [(Issue.ARGUMENTS, text) for text in leaves(function.get("arguments"))]
    return parts


def preamble_parts(chat: Chat) -> list[Part]:
    """What a template may put anywhere in a chat."""
    systems = (m for m in chat.messages if m["role"] in ("system", "developer"))
    parts = [(Issue.SYSTEM, message["content"]) for message in systems]
    tools = chat.tools if isinstance(chat.tools, list) else []
    parts += [(Issue.TOOLS, str(function_of(tool).get("name", ""))) for tool in tools]
    documents = leaves((chat.variables or {}).get("documents"))
    return _stripped([*parts, (Issue.DOCUMENTS, max(documents, key=len, default=""))])


def function_of(call: Any) -> dict[str, Any]:
    """The name and arguments of a tool or a call, which may be wrapped in {"function": …}."""
    inner = call.get("function", call) if isinstance(call, dict) else None
    return inner if isinstance(inner, dict) else {}


def missing(parts: list[Part], text: str) -> set[Issue]:
    """The kinds of part that `text` lacks. One stretch of the text stands for one part only."""
    if _in_order(parts, text):
        return set()
    lost: set[Issue] = set()
    rest = []
    for n, (issue, part) in enumerate(sorted(parts, key=lambda part: -len(part[1]))):
        if n < _MOST_SEARCHES and part in text:
            text = text.replace(part, " ", 1)
        elif n < _MOST_SEARCHES and part.isascii() and not _WORD.search(_unescaped(part)):
            lost |= {issue} - {Issue.ARGUMENTS}  # punctuation in arguments may be escaped
        else:
            rest.append((issue, part))
    # Words survive escaping, indenting and the like.
    there = _words(text)
    for issue, part in rest:
        wanted = _words(part)
        if all(there[word] >= count for word, count in wanted.items()):
            there.subtract(wanted)
        else:
            lost.add(issue)
    return lost


def has_trace(parts: list[Part], text: str) -> bool:
    """Whether `text` holds anything of the parts, even one word."""
    there = _words(text)
    return any(part in text for _, part in parts[:_MOST_SEARCHES]) or any(
        word in there for _, part in parts for word in _words(part)
    )


def _in_order(parts: list[Part], text: str) -> bool:
    at = 0
    for _, part in parts:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _stripped(parts: list[Part]) -> list[Part]:
    return [(issue, text.strip()) for issue, text in parts if text.strip()]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_unescaped(text).casefold()))
