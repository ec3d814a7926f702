"""Renders chats with a Hugging Face chat template, and finds what the assistant says in them."""

import json
import os
import re
from bisect import bisect_right
from contextlib import suppress
from datetime import datetime
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.data.records.fields import (
    FLAGGED_PARTS,
    REASONING_FIELDS,
    BadRecord,
    Chat,
    Message,
    check_length,
)
from trainer.errors import InputError

Span = tuple[int, int]  # of characters

# At most this many turns of a chat may each need a rendering of the whole chat.
SEARCH_LIMIT = 64
_FEW_TURNS = 4  # up to here, rendering the whole chat for each turn is the faster way

# Unicode sets these code points aside for a program's internal use.
_HOLE = "\ufdd0\ufdd1\ufdd0"
_MARK = "\ufdd2\ufdd3\ufdd2"
_PART_OPENS = "\ufdd4"
_PART_CLOSES = "\ufdd5"
_BLANK_TURN = {"role": "assistant", "content": _HOLE}
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_TAGGED_TEMPLATE = (
    "data.chat_template=FILE, with {% generation %} and {% endgeneration %} around the "
    "assistant's text"
)
# Templates that print today's date would change the data from one day to the next.
_TODAY = datetime(2024, 7, 26)


class ChatTemplate:
    """A compiled chat template, which also finds the assistant's text in what it renders.

    Few templates mark the assistant's text. For the others, it is whatever differs when the
    chat is rendered again with a hole in place of the turn. Comparing with the chat so far would
    not do: Qwen3 drops earlier thinking, and Mistral moves the system prompt to the last question.
    """

    def __init__(self, source: str, named_tokens: dict[str, str], specials: list[str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters.update(tojson=_to_json, generation=lambda text: f"{_MARK}{text}{_MARK}")
        jinja.globals.update(named_tokens, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}", source
        )
        try:
            self._template = jinja.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, on its line {error.lineno}: "
                f"{error.message} Name a correct one with data.chat_template=FILE."
            ) from None
        longest_first = sorted(specials, key=len, reverse=True)
        self._frame = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._special = re.compile(rf"\s*(?:{self._frame.pattern})")
        try:
            self._opening, self._closing = self._probe()
        except BadRecord:  # it insists on more, such as a system prompt
            self._opening = self._closing = ""

    def render(self, chat: Chat, turns: list[int]) -> tuple[str, list[Span]]:
        """Return the text, and the parts of it that the assistant writes in these turns."""
        # A character is at least a byte, so this refuses early what would be refused later.
        check_length(utf8_bytes=sum(len(message["content"]) for message in chat.messages))
        if any(_MARK in m["content"] or _HOLE in m["content"] for m in chat.messages):
            raise BadRecord("a message holds the noncharacters U+FDD0 to U+FDD3. Remove them.")
        marked = self._render(chat)
        check_length(utf8_bytes=len(marked))
        text = marked.replace(_MARK, "")
        if text != marked and len(turns) == sum(m["role"] == "assistant" for m in chat.messages):
            edges = [0]
            for part in marked.split(_MARK):
                edges.append(edges[-1] + len(part))
            return text, list(zip(edges[1:-1:2], edges[2::2], strict=False))
        return text, self._locate(chat, turns, text)

    def by_turn(
        self, chat: Chat, turns: list[int], text: str, spans: list[Span]
    ) -> list[tuple[list[int], list[Span]]]:
        """Pair each turn with its spans. {% generation %} tags may give a turn several, or none."""
        if len(spans) == len(turns):
            return [([turn], [span]) for turn, span in zip(turns, spans, strict=True)]
        try:
            ends = [end for _, end in self._locate(chat, turns, text)]
        except BadRecord:
            return [(turns, spans)]
        groups: list[tuple[list[int], list[Span]]] = [([turn], []) for turn in turns]
        for span in spans:
            groups[min(bisect_right(ends, span[0]), len(ends) - 1)][1].append(span)
        return groups

    def flagged_spans(self, chat: Chat, turns: list[int], text: str) -> list[Span]:
        """Return where the flagged parts of these turns lie in `text`, the rendered chat."""
        # A mark at the very edge of a content would keep the template from trimming it.
        for trims in (False, True):
            messages = list(chat.messages)
            for turn in turns:
                for name, ranges in messages[turn][FLAGGED_PARTS].items():
                    said = _with_marks(messages[turn].get(name, ""), ranges, trims)
                    messages[turn] = messages[turn] | {name: said}
            marked = self._render(chat, messages).replace(_MARK, "")
            pieces = re.split(f"([{_PART_OPENS}{_PART_CLOSES}])", marked)
            marks = pieces[1::2]
            are_paired = marks == [_PART_OPENS, _PART_CLOSES] * (len(marks) // 2)
            if are_paired and "".join(pieces[::2]) == text:
                edges = list(accumulate(map(len, pieces[::2])))
                return list(zip(edges[::2], edges[1::2], strict=False))
        raise BadRecord(
            "the chat template rewrites a turn whose parts have flags, so that they cannot be "
            "found. Flag whole turns, or name another template with data.chat_template=FILE."
        )

    def endings(self) -> list[str]:
        """Return the trained texts that close an answer or a tool call, such as "<|im_end|>"."""
        # Some templates insist on a system prompt or on tools.
        function = {"name": "f", "description": "?", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}]
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        asked = [{"role": role, "content": "?"} for role in ("system", "user")]
        endings = [self._closing]
        for answer in ({"content": "Yes"}, {"content": "", "tool_calls": [call]}):
            with suppress(BadRecord):
                chat = Chat([*asked, {"role": "assistant", **answer}], tools)
                text, spans = self.render(chat, [2])
                said = "".join(text[start:end] for start, end in spans).rstrip()
                endings += [stop for stop in self._frame.findall(said)[-1:] if said.endswith(stop)]
        return [ending for ending in dict.fromkeys(endings) if ending]

    def answer_header(self) -> str:
        """Return what stands between a question and any answer, in training and in generation."""
        chat = Chat([{"role": "user", "content": _HOLE}])
        texts = (self._render(chat, prompt=True), self._render(chat, [*chat.messages, _BLANK_TURN]))
        headers = [text.replace(_MARK, "").partition(_HOLE)[2] for text in texts]
        return os.path.commonprefix(headers).strip()

    def without_frame(self, turn: str) -> str:
        """Remove from a rendered turn what the template writes around every answer."""
        return self._frame.sub(" ", turn.removeprefix(self._opening).removesuffix(self._closing))

    def has_frame(self, text: str) -> bool:
        """Whether `without_frame` would take something from this text of the assistant's own."""
        return self.without_frame(text) != text

    def _render(
        self, chat: Chat, messages: list[Message] | None = None, prompt: bool = False
    ) -> str:
        variables = {"documents": None, **(chat.variables or {}), "tools": chat.tools}
        messages = chat.messages if messages is None else messages
        if chat.null_content:
            messages = [
                m | {"content": None} if "tool_calls" in m and not m["content"] else m
                for m in messages
            ]
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(
                f"the chat template refuses this chat ({error}). "
                "Mend the record, or name another template with data.chat_template=FILE."
            ) from None

    def _around(self, chat: Chat, turns: list[int]) -> list[str]:
        """The text before, between and after these turns."""
        messages = list(chat.messages)
        for turn in turns:
            messages[turn] = _BLANK_TURN
        try:
            return self._render(chat, messages).replace(_MARK, "").split(_HOLE)
        except BadRecord:
            return []

    def _probe(self) -> tuple[str, str]:
        """What the assistant itself writes before and after the content of its turn."""
        question = Chat([{"role": "user", "content": "?"}])
        answered = self._render(question, [*question.messages, _BLANK_TURN]).replace(_MARK, "")
        before, _, after = answered.partition(_HOLE)
        prompt = self._render(question, prompt=True)
        has_prompt = before.startswith(prompt) and prompt != self._render(question)
        stop = self._special.search(after)
        return before[len(prompt) :] if has_prompt else "", after[: stop.end()] if stop else after

    def _closed(self, text: str, end: int) -> int:
        """Where a turn ends whose content ends at `end`."""
        if self._closing and text.startswith(self._closing, end):
            return end + len(self._closing)
        stop = self._special.match(text, end)
        return stop.end() if stop else end

    def _locate(self, chat: Chat, turns: list[int], text: str) -> list[Span]:
        """The span of each turn, in time that grows in step with the length of the chat."""
        if spans := self._verbatim(chat, turns, text):
            return spans
        if len(turns) <= _FEW_TURNS:
            return [self._span(chat, turn, text) for turn in turns]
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
                if span := self._span_in_excerpt(chat, near, answers[n - 1], turn, text, previous):
                    found[turn] = span
                    continue
            if turn in trained:
                if (searches := searches + 1) > SEARCH_LIMIT:
                    raise BadRecord(
                        f"with this chat template, a chat has a limit of {SEARCH_LIMIT} trained "
                        f"turns. Split it, or give {_TAGGED_TEMPLATE}."
                    )
                found[turn] = self._span(chat, turn, text)
        return [found[turn] for turn in turns]

    def _span_in_excerpt(
        self, chat: Chat, near: list[int], before: int, turn: int, text: str, previous: Span
    ) -> Span | None:
        """Finds `turn` in a chat of only the `near` messages. That holds for the whole `text` too
        if it goes on in the same way after `previous`, the span of the answer `before`."""
        excerpt = chat._replace(messages=[chat.messages[n] for n in near])
        with suppress(BadRecord):
            short = self._render(excerpt).replace(_MARK, "")
            _, at = self._span(excerpt, near.index(before), short)
            start, end = self._span(excerpt, near.index(turn), short)
            # One character more shows that the turn does not go on in the whole text.
            if at <= start and text.startswith(short[at : end + 1], previous[1]):
                return previous[1] + start - at, previous[1] + end - at
        return None

    def _verbatim(self, chat: Chat, turns: list[int], text: str) -> list[Span] | None:
        """Find all turns with one more rendering, if the template at most trims their content."""
        around = self._around(chat, turns)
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
            start = at + len(before.removesuffix(self._opening))
            at += len(before) + len(content)
            spans.append((start, self._closed(text, at)))
        return spans if text[at:] == around[-1] else None

    def _span(self, chat: Chat, turn: int, text: str) -> Span:
        if len(around := self._around(chat, [turn])) == 2:
            before = around[0].removesuffix(self._opening)
            after = around[1]
            if text.startswith(before) and text.endswith(after):
                return len(before), self._closed(text, len(text) - len(after))
        # A template may refuse a tool's answer once the call before it is a hole.
        before = self._render(chat, chat.messages[:turn], prompt=True).replace(_MARK, "")
        through = self._render(chat, chat.messages[: turn + 1]).replace(_MARK, "").rstrip()
        if text.startswith(through) and through.startswith(before) and through != before:
            return len(before), len(through)
        raise BadRecord(
            f"message {turn + 1} cannot be found in what the chat template makes of this chat. "
            f"Give {_TAGGED_TEMPLATE}."
        )


def trained_turns(chat: Chat) -> list[int]:
    """The assistant's turns that say something, and that no flag marks as context."""
    fields = ("tool_calls", *REASONING_FIELDS)
    return [
        n
        for n, message in enumerate(chat.messages)
        if message["role"] == "assistant" and message.get("weight") != 0
        if message["content"].strip() or any(map(message.get, fields))
    ]


def _with_marks(text: str, ranges: list[Span], trims: bool) -> str:
    """Put marks around the ranges. With `trims`, none goes into the spaces at the text's ends."""
    first = len(text) - len(text.lstrip()) if trims else 0
    last = len(text.rstrip()) if trims else len(text)
    pieces = []
    at = 0
    for start, end in ranges:
        start = max(start, first)
        end = min(end, last)
        if start < end:
            pieces += [text[at:start], _PART_OPENS, text[start:end], _PART_CLOSES]
            at = end
    return "".join([*pieces, text[at:]])


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
