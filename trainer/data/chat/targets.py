"""Renders a chat as documents with their targets, and finds what the template leaves out."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from trainer.data.chat import history, omissions
from trainer.data.chat.form import ChatForm, trained_turns
from trainer.data.chat.joined import located_turns
from trainer.data.chat.template import check_messages, flagged_spans
from trainer.data.chat.text import (
    CHARACTER_LIMIT,
    Span,
    TextDocument,
    common_prefix,
    shifted,
    without,
)
from trainer.data.chat.thoughts import reasoning_of
from trainer.data.chat.turns import Turn, asked_spans, generated_turn
from trainer.data.records.fields import FLAGGED_PARTS, REASONING_FIELDS, BadRecord, Chat, Message
from trainer.data.records.ledger import LEFT_OUT, Issue


class Outcome(NamedTuple):
    documents: list[TextDocument]  # none if the chat is left out, or has nothing to train on
    issues: list[Issue]


class _Arguments(dict[str, Any]):
    """A mapping that prints as JSON, for templates that write it with no `tojson`."""

    def __str__(self) -> str:
        return _as_json(self)


def render_turns(form: ChatForm, chat: Chat) -> Outcome:
    """Return documents in which each trained turn follows exactly its generation prompt.

    A turn joins the document before it if its prompt continues that text. To get one answer after
    one prompt, give the prompt's messages a `weight` of 0.
    """
    return _rendered(form, chat, _each)


def render_joined(form: ChatForm, chat: Chat) -> Outcome:
    """Return one document: the whole chat as the template writes it, closed by a stop token."""
    return _rendered(form, chat, _joined)


def render_whole(form: ChatForm, chat: Chat) -> Outcome:
    """Return exactly what `apply_chat_template` writes, as one document with no targets."""
    check_messages(chat.messages)

    def render(variant: Chat) -> Outcome:
        text = form.template.render(variant, variant.messages)
        parts = omissions.context_parts(chat.messages) + omissions.preamble_parts(chat)
        issues = omissions.missing(parts, text)
        issues |= omissions.missing(omissions.target_parts(chat.messages[-1]), text)
        return Outcome([TextDocument(text, [], [])], [*issues])

    return _in_any_form(chat, render)


def _rendered(
    form: ChatForm, chat: Chat, render: Callable[[ChatForm, Chat, list[int]], Outcome]
) -> Outcome:
    check_messages(chat.messages)
    chat = form.readable(chat)
    turns = trained_turns(chat)
    if not turns:
        return Outcome([], [])
    wanted = sum(m["role"] == "assistant" and m.get("weight") != 0 for m in chat.messages)
    documents, issues = _in_any_form(chat, lambda variant: render(form, variant, turns))
    is_left_out = any(issue in LEFT_OUT for issue in issues)
    empty_turns = 0 if is_left_out else wanted - len(turns)
    return Outcome(documents, issues + [Issue.EMPTY_TURN] * empty_turns)


def _in_any_form(chat: Chat, render: Callable[[Chat], Outcome]) -> Outcome:
    """Render the chat with its tool calls in the first form that the template writes whole."""
    causes = []
    errors = []
    for variant in _variants(chat):
        try:
            documents, issues = render(variant)
        except BadRecord as error:
            errors.append(error)
            continue
        cause = next((issue for issue in LEFT_OUT if issue in issues), None)
        if cause is None:
            return Outcome(documents, issues)
        causes.append(cause)
    if not causes:
        raise min(errors, key=lambda error: _Arguments.__name__ in str(error))
    return Outcome([], [max(causes, key=LEFT_OUT.index)])


def _variants(chat: Chat) -> Iterator[Chat]:
    """Templates differ in the form of tool calls that they write. The usual one comes first:
    arguments as a mapping and not a string, beside an empty content and not None."""
    if not any(message.get("tool_calls") for message in chat.messages):
        yield chat
        return
    forms: list[Callable[[dict[str, Any]], Any]] = [_Arguments, _as_json]
    for null_content, form in product((False, True), forms):
        messages = [_with_arguments(message, form) for message in chat.messages]
        yield chat._replace(messages=messages, null_content=null_content)
    messages = [_as_one_thought(_with_arguments(message, _Arguments)) for message in chat.messages]
    yield chat._replace(messages=messages)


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


def _as_one_thought(message: Message) -> Message:
    """A template that takes the text before a call for reasoning refuses to get both."""
    reasoning = reasoning_of(message)
    if not (reasoning and message.get("tool_calls")) or FLAGGED_PARTS in message:
        return message
    thought = f"{reasoning}\n\n{message['content']}".strip()
    return message | {"content": ""} | dict.fromkeys(message.keys() & REASONING_FIELDS, thought)


def _each(form: ChatForm, chat: Chat, wanted: list[int]) -> Outcome:
    history.check_turns(len(wanted), history.TURN_LIMIT)
    turns = _promptable(form, chat, wanted)
    issues = [Issue.NO_PROMPT] * (len(wanted) - len(turns))
    if not turns:
        return Outcome([], issues)
    generated: Iterable[Turn] | None = history.plain_turns(form, chat, turns)
    if generated is None:
        generated = history.generated_turns(form, chat, turns)
        generated = _accounted(form, chat, turns, generated, issues)
    documents: list[TextDocument] = []
    characters = 0
    for turn in generated:
        start = len(turn.prompt)
        text = turn.prompt + turn.said
        said = shifted(without([(0, len(turn.said))], turn.hidden), start)
        prompted = [] if form.lacks_prompt else [(start, len(text))]
        characters += _add(documents, TextDocument(text, turn.asked + said, prompted))
        if characters > CHARACTER_LIMIT:
            raise BadRecord(
                f"the chat's turns, each with its prompt, pass the limit of {CHARACTER_LIMIT:,} "
                "characters. Split it, or set data.turns=joined."
            )
    issues += omissions.missing(omissions.preamble_parts(chat), turn.prompt)
    _add(documents, _whole(form, chat, turns[-1], turn))
    return Outcome(documents, issues)


def _promptable(form: ChatForm, chat: Chat, turns: list[int]) -> list[int]:
    """Leave out a greeting if the template refuses to end a chat before its first question."""
    question = next((n for n, m in enumerate(chat.messages) if m["role"] == "user"), 0)
    if turns[0] > question:
        return turns
    form.template.render(chat, chat.messages)
    refused = set()
    for turn in (turn for turn in turns if turn < question):
        try:
            generated_turn(form, chat, chat.messages[:turn], chat.messages[turn])
        except BadRecord:
            refused.add(turn)
    return [turn for turn in turns if turn not in refused]


def _whole(form: ChatForm, chat: Chat, last: int, turn: Turn) -> TextDocument:
    """Return the whole chat, with the flagged parts that follow its last trained turn."""
    rest = len(chat.messages) - last - 1
    if not rest:
        return TextDocument(turn.whole, [], [])
    chat = form.thoughts.switched(chat, form.thoughts.reasons(chat.messages[last]))
    text = form.template.render(chat, chat.messages)
    asked = asked_spans(
        text, chat.messages, rest, lambda marked: form.template.render(chat, marked)
    )
    return TextDocument(text, asked, [])


def _add(documents: list[TextDocument], new: TextDocument) -> int:
    """Add a document, or let it continue the last one. Return how many characters that adds."""
    if documents and new.text.startswith(documents[-1].text):
        text, trained, turns = documents[-1]
        trained += new.trained
        turns += new.turns
        documents[-1] = TextDocument(new.text, trained, turns)
        return len(new.text) - len(text)
    if not new.trained:
        return 0
    documents.append(new)
    return len(new.text)


def _accounted(
    form: ChatForm, chat: Chat, turns: list[int], generated: Iterable[Turn], issues: list[Issue]
) -> Iterator[Turn]:
    """Add to `issues` what each turn and its prompt lack. An emptied turn is not trained on."""
    lost_context = set()
    following = 0
    prompt = ""
    for n, turn in zip(turns, generated, strict=True):
        added = turn.prompt[common_prefix(prompt, turn.prompt) :]
        lost_context |= omissions.missing(
            omissions.context_parts(chat.messages[following:n]), added
        )
        following = n
        prompt = turn.prompt
        lost, is_empty = _lost(form, [chat.messages[n]], turn.said)
        issues += lost
        if form.thoughts.is_second(chat.messages[n], prompt):
            issues.append(Issue.SECOND_THOUGHT)
        if is_empty or turn.hidden == [(0, len(turn.said))]:
            issues.append(Issue.EMPTIED)
            turn = turn._replace(hidden=[(0, len(turn.said))])
        yield turn
    issues += lost_context


def _lost(form: ChatForm, messages: list[Message], said: str) -> tuple[set[Issue], bool]:
    """Return what the text of these turns lacks, and whether nothing of them is left."""
    parts = [part for message in messages for part in omissions.target_parts(message)]
    # The end token and the like must not pass for a short answer or a tool's name.
    bare = form.without_frame(said)
    lost = omissions.missing(parts, bare)
    if lost and any(form.without_frame(part) != part for _, part in parts):
        lost = omissions.missing(parts, said)
    return lost, not omissions.has_trace(parts, bare) if lost else not (parts or bare.strip())


def _joined(form: ChatForm, chat: Chat, turns: list[int]) -> Outcome:
    if any(form.thoughts.reasons(chat.messages[turn]) for turn in turns):
        chat = form.thoughts.switched(chat, True)
    text, groups = located_turns(form, chat, turns)
    issues: list[Issue] = []
    kept: list[Span] = []
    gaps = []
    lost_context = set()
    at = 0
    following = 0
    earlier = ""
    for group, own in groups:
        said = "\n".join(text[start:end] for start, end in own)
        lost, is_empty = _lost(form, [chat.messages[n] for n in group], said)
        issues += lost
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
            following = group[-1] + 1
            earlier = form.without_frame(said)
    lost_context |= omissions.missing(omissions.preamble_parts(chat), "\n".join([*gaps, text[at:]]))
    issues += lost_context
    trained = _with_flagged_parts(form, chat, text, kept)
    if kept and kept[-1][1] == at and following == len(chat.messages):
        start = kept[-1][0]
        said = form.endings.closed(text[start:], bool(chat.messages[-1].get("tool_calls")))
        if not text.startswith(said, start):  # The template writes no stop token after it.
            text = text[:start] + said
            trained.append((min(at, len(text) - 1), len(text)))
    return Outcome([TextDocument(text, trained, [])] if trained else [], issues)


def _with_flagged_parts(form: ChatForm, chat: Chat, text: str, spans: list[Span]) -> list[Span]:
    """Take the assistant's flagged parts out of the spans, and put those of other turns in."""
    messages = chat.messages

    def render(marked: list[Message]) -> str:
        return form.template.render(chat, marked)

    def write(mark: Callable[[Message], Message]) -> str:
        return render([mark(m) if m["role"] == "assistant" else m for m in messages])

    if any(FLAGGED_PARTS in m and m["role"] == "assistant" for m in messages):
        spans = without(spans, flagged_spans(text, write))
    return spans + asked_spans(text, messages, len(messages), render)
