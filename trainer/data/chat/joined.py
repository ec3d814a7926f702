"""Writes a chat as one text, and finds the assistant's turns in it.

Few templates mark the assistant's text. For the others, it is whatever differs when the chat is
rendered again with a hole in place of the turn. Comparing with the chat so far would not do: Qwen3
drops earlier thinking, and Mistral moves the system prompt to the last question.
"""

from bisect import bisect_right
from contextlib import suppress

from trainer.data.chat.form import ChatForm
from trainer.data.chat.template import BLANK_ANSWER, HOLE
from trainer.data.chat.text import Span
from trainer.data.chat.thoughts import without_reasoning
from trainer.data.records.fields import BadRecord, Chat

# At most this many turns of a chat may each need a rendering of the whole chat.
SEARCH_LIMIT = 64
_FEW_TURNS = 4  # up to here, rendering the whole chat for each turn is the faster way
_TAGGED_TEMPLATE = (
    "data.chat_template=FILE, with {% generation %} and {% endgeneration %} around the "
    "assistant's text"
)


def located_turns(
    form: ChatForm, chat: Chat, turns: list[int]
) -> tuple[str, list[tuple[list[int], list[Span]]]]:
    """Return the text, and each turn with its spans. Tags may give a turn several, or none."""
    text, spans = form.template.render_tagged(chat, chat.messages)
    if not spans or len(turns) < sum(m["role"] == "assistant" for m in chat.messages):
        spans = _locate(form, chat, turns, text)
    if len(spans) == len(turns):
        return text, [([turn], [span]) for turn, span in zip(turns, spans, strict=True)]
    try:
        ends = [end for _, end in _locate(form, chat, turns, text)]
    except BadRecord:
        return text, [(turns, spans)]
    groups: list[tuple[list[int], list[Span]]] = [([turn], []) for turn in turns]
    for span in spans:
        groups[min(bisect_right(ends, span[0]), len(ends) - 1)][1].append(span)
    return text, groups


def _around(form: ChatForm, chat: Chat, turns: list[int]) -> list[str]:
    """The text before, between and after these turns."""
    messages = list(chat.messages)
    for turn in turns:
        messages[turn] = BLANK_ANSWER
    try:
        return form.template.render(chat, messages).split(HOLE)
    except BadRecord:
        return []


def _closed(form: ChatForm, text: str, end: int) -> int:
    """Where a turn ends whose content ends at `end`."""
    written, generated, _ = form.endings.answer
    if generated and text.startswith(generated, end):
        return end + len(generated)
    if stop := form.endings.leading_special.match(text, end):
        return stop.end()
    return end + len(written) if text.startswith(written, end) else end


def _locate(form: ChatForm, chat: Chat, turns: list[int], text: str) -> list[Span]:
    """The span of each turn, in time that grows in step with the length of the chat."""
    if spans := _verbatim(form, chat, turns, text):
        return spans
    if len(turns) <= _FEW_TURNS:
        return [_span(form, chat, turn, text) for turn in turns]
    answers = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    question = max((n for n, m in enumerate(chat.messages) if m["role"] == "user"), default=0)
    found: dict[int, Span] = {}
    trained = set(turns)
    searches = 0
    for n, turn in enumerate(answers):
        if n and (previous := found.get(answers[n - 1])):
            end = answers[n + 1] + 1 if n + 1 < len(answers) else len(chat.messages)
            near = [*range(answers[0]), *range(answers[n - 1], end)]
            # Many templates treat a turn otherwise once another question has followed it.
            near += [question] if question >= end else []
            excerpt = chat._replace(messages=[chat.messages[n] for n in near])
            places = near.index(answers[n - 1]), near.index(turn)
            if span := _span_in_excerpt(form, excerpt, *places, text, previous):
                found[turn] = span
                continue
        if turn in trained:
            if (searches := searches + 1) > SEARCH_LIMIT:
                raise BadRecord(
                    f"with this chat template, a joined chat has a limit of {SEARCH_LIMIT} trained "
                    f"turns. Split it, or give {_TAGGED_TEMPLATE}."
                )
            found[turn] = _span(form, chat, turn, text)
    return [found[turn] for turn in turns]


def _span_in_excerpt(
    form: ChatForm, excerpt: Chat, before: int, turn: int, text: str, previous: Span
) -> Span | None:
    """Find `turn` in an excerpt of the chat. That holds for the whole `text` too if it goes on in
    the same way after `previous`, the span of the answer `before`."""
    with suppress(BadRecord):
        short = form.template.render(excerpt, excerpt.messages)
        _, at = _span(form, excerpt, before, short)
        start, end = _span(form, excerpt, turn, short)
        # One character more shows that the turn does not go on in the whole text.
        if at <= start and text.startswith(short[at : end + 1], previous[1]):
            return previous[1] + start - at, previous[1] + end - at
    return None


def _verbatim(form: ChatForm, chat: Chat, turns: list[int], text: str) -> list[Span] | None:
    """Find all turns with one more rendering, if the template at most trims their content."""
    around = _around(form, chat, turns)
    if len(around) != len(turns) + 1:
        return None
    spans = []
    at = 0
    for before, turn, after in zip(around, turns, around[1:], strict=False):
        content = chat.messages[turn]["content"]
        if not text.startswith(before + content + after, at):
            content = content.strip()
        if not text.startswith(before + content, at):
            return None
        start = at + len(before.removesuffix(form.opening))
        at += len(before) + len(content)
        spans.append((start, _closed(form, text, at)))
    return spans if text[at:] == around[-1] else None


def _span(form: ChatForm, chat: Chat, turn: int, text: str) -> Span:
    def headers(before: str) -> list[str]:
        """Return those that `text` starts with. A turn's own thought replaces an empty one."""
        candidates = before, before[: form.thoughts.tail(before).start]
        return [header for header in candidates if text.startswith(header)]

    if len(around := _around(form, chat, [turn])) == 2:
        after = around[1]
        for before in headers(around[0].removesuffix(form.opening)) if text.endswith(after) else ():
            return len(before), _closed(form, text, len(text) - len(after))
    # A template may refuse a tool's answer once the call before it is a hole.
    so_far = chat.messages[: turn + 1]
    for messages in (so_far, [*map(without_reasoning, so_far)]):
        through = form.template.render(chat, messages).rstrip()
        for before in headers(form.template.render(chat, messages[:-1], prompt=True)):
            if text.startswith(through) and len(through) > len(before):
                return len(before), len(through)
    raise BadRecord(
        f"message {turn + 1} cannot be found in what the chat template makes of this chat. "
        f"Set data.turns=each, or give {_TAGGED_TEMPLATE}."
    )
