"""Renders a chat as text and targets, and counts what the template leaves out."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from trainer.data.chat import omissions
from trainer.data.chat.template import ChatTemplate, Span, trained_turns
from trainer.data.records.fields import FLAGGED_PARTS, BadRecord, Chat, Message
from trainer.data.records.ledger import Issue, Ledger

_Outcome = tuple[str, list[Span], list[Issue]]


class _Arguments(dict[str, Any]):
    """A mapping that prints as JSON, for templates that write it with no `tojson`."""

    def __str__(self) -> str:
        return _as_json(self)


def render_targets(template: ChatTemplate, chat: Chat, ledger: Ledger) -> tuple[str, list[Span]]:
    """Return the text, and the parts of it that are trained on."""
    text, spans, issues = _with_fitting_arguments(template, chat)
    for issue in issues:
        ledger.count(issue)
    return text, spans


def _with_fitting_arguments(template: ChatTemplate, chat: Chat) -> _Outcome:
    """Templates differ in the form of tool calls that they write. The usual one comes first:
    arguments as a mapping and not a string, beside an empty content and not None."""
    if not any(message.get("tool_calls") for message in chat.messages):
        return _accounted(template, chat)
    outcomes = []
    errors = []
    forms: list[Callable[[dict[str, Any]], Any]] = [_Arguments, _as_json]
    for null_content, form in product((False, True), forms):
        messages = [_with_arguments(message, form) for message in chat.messages]
        try:
            outcome = _accounted(
                template, chat._replace(messages=messages, null_content=null_content)
            )
        except BadRecord as error:
            errors.append(error)
            continue
        if not _lost_calls(outcome):
            return outcome
        outcomes.append(outcome)
    if not outcomes:
        raise min(errors, key=lambda error: _Arguments.__name__ in str(error))
    return min(outcomes, key=_lost_calls)


def _lost_calls(outcome: _Outcome) -> int:
    return sum(issue in (Issue.CALLS, Issue.ARGUMENTS) for issue in outcome[2])


def _as_json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _with_arguments(message: Message, form: Callable[[dict[str, Any]], Any]) -> Message:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        is_mapping = isinstance(call.get("arguments"), dict)
        return call | {"arguments": form(call["arguments"])} if is_mapping else call

    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(converted, calls)]} if calls else message


def _accounted(template: ChatTemplate, chat: Chat) -> _Outcome:
    turns = trained_turns(chat)
    if not turns:
        return "", [], []
    text, spans = template.render(chat, turns)
    wanted = sum(m["role"] == "assistant" and m.get("weight") != 0 for m in chat.messages)
    issues = [Issue.EMPTY_TURN] * (wanted - len(turns))
    kept = []
    gaps = []
    lost_context = set()
    at = 0
    following = 0
    earlier = ""
    for group, own in template.by_turn(chat, turns, text, spans):
        parts = [part for n in group for part in omissions.target_parts(chat.messages[n])]
        said = "\n".join(text[start:end] for start, end in own)
        # The end token and the like must not pass for a short answer or a tool's name.
        bare = template.without_frame(said)
        lost = omissions.missing(parts, bare)
        if lost and any(template.has_frame(part) for _, part in parts):
            lost = omissions.missing(parts, said)
        is_empty = not omissions.has_trace(parts, bare) if lost else not (parts or bare.strip())
        issues += lost - {Issue.ARGUMENTS} if Issue.CALLS in lost else lost
        if is_empty:
            issues.append(Issue.EMPTIED)
        else:
            kept += own
        if own:
            gaps.append(text[at : own[-1][0]])
            context = omissions.context_parts(chat.messages[following : group[-1]])
            absent = omissions.missing(context, gaps[-1])
            if Issue.RESULTS in absent and Issue.RESULTS not in omissions.missing(context, earlier):
                absent ^= {Issue.RESULTS, Issue.RESULTS_TRAINED}
            lost_context |= absent
            at = own[-1][1]
            following = group[-1]
            earlier = bare
    lost_context |= omissions.missing(omissions.preamble_parts(chat), "\n".join([*gaps, text[at:]]))
    return text, _with_flagged_parts(template, chat, text, kept), [*issues, *lost_context]


def _with_flagged_parts(
    template: ChatTemplate, chat: Chat, text: str, spans: list[Span]
) -> list[Span]:
    """Take the assistant's flagged parts out of the spans, and put those of other turns in."""
    flagged = [n for n, message in enumerate(chat.messages) if FLAGGED_PARTS in message]
    if not flagged:
        return spans
    trained = np.zeros(len(text), bool)
    for start, end in spans:
        trained[start:end] = True
    for of_assistant in (True, False):
        turns = [n for n in flagged if (chat.messages[n]["role"] == "assistant") == of_assistant]
        for start, end in template.flagged_spans(chat, turns, text) if turns else ():
            trained[start:end] = not of_assistant
    edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
