"""Renders chats with a Hugging Face chat template."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.data.chat.text import Span
from trainer.data.records.fields import FLAGGED_PARTS, BadRecord, Chat, Message, check_length
from trainer.errors import InputError

# Unicode sets these code points aside for a program's internal use.
HOLE = "\ufdd0\ufdd1\ufdd0"
_TAG = "\ufdd2\ufdd3\ufdd2"
_PART_OPENS = "\ufdd4"
_PART_CLOSES = "\ufdd5"

QUESTION = {"role": "user", "content": "?"}
BLANK_QUESTION = {"role": "user", "content": HOLE}
BLANK_ANSWER = {"role": "assistant", "content": HOLE}
_FUNCTION = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _FUNCTION}]
TEMPLATE_FOR_BYTES = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message['tool_calls'] or [] %}{% set function = call.function or call %}"
    "{{ ' ' if message.content or not loop.first }}{{ function.name }}({{ function.arguments }})"
    "{% endfor %}{{ '\\n' }}{% endfor %}"
)

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Templates that print today's date would change the data from one day to the next.
_TODAY = datetime(2024, 7, 26)
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the commonest look-ups at once, with what Jinja's checks would let through."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class ChatTemplate:
    """A compiled chat template. `variables` are those that it gets unless a chat has its own."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        jinja = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters.update(tojson=_to_json, generation=lambda text: f"{_TAG}{text}{_TAG}")
        jinja.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
        self.source, tags = _GENERATION_TAG.subn(
            lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}", source
        )
        try:
            syntax = jinja.parse(self.source)
            self.cues = _cues(syntax)
            self._template = jinja.from_string(syntax)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, on its line {error.lineno}: "
                f"{error.message} Name a correct one with data.chat_template=FILE."
            ) from None
        # Each rendering copies them, which is slow from the chain of mappings that Jinja keeps.
        self._template.globals = dict(self._template.globals)
        self.variables = variables
        self._has_tags = tags > 0
        self._empty_chat = Chat([])
        self._reads_parts = False
        if not self._writes_a_question():
            self._find_what_it_needs()

    def render(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        """Return the text of these messages, with the chat's tools and variables."""
        return self._marked(chat, messages, prompt).replace(_TAG, "")

    def render_tagged(self, chat: Chat, messages: list[Message]) -> tuple[str, list[Span] | None]:
        """Also return what lies between {% generation %} tags, if the template has any."""
        pieces = self._marked(chat, messages, prompt=False).split(_TAG)
        return "".join(pieces), _every_second(pieces) if self._has_tags else None

    def probe(
        self, *messages: Message, prompt: bool = False, variables: dict[str, Any] | None = None
    ) -> str:
        """Return the text of a made-up chat, or "" if the template refuses it."""
        chat = self.made_up(*messages)._replace(variables=variables)
        with suppress(BadRecord):
            return self.render(chat, chat.messages, prompt)
        return ""

    def prompt_before(self, answer: Message, variables: dict[str, Any]) -> str:
        """Return the generation prompt of `probe(QUESTION, answer)`, or "" if it is refused."""
        chat = self.made_up(QUESTION, answer)._replace(variables=variables)
        with suppress(BadRecord):
            return self.render(chat, chat.messages[:-1], prompt=True)
        return ""

    def made_up(self, *messages: Message) -> Chat:
        """Return a chat of these messages, with whatever else the template insists on."""
        chat = self._empty_chat
        has_calls = any("tool_calls" in message for message in messages)
        return Chat([*chat.messages, *messages], TOOLS if has_calls else chat.tools)

    def _writes_a_question(self) -> bool:
        return HOLE in self.probe(BLANK_QUESTION, prompt=True)

    def _find_what_it_needs(self) -> None:
        """Some templates insist on a system prompt or tools. Some for images skip a string."""
        self._empty_chat = Chat([{"role": "system", "content": "?"}], TOOLS)
        if self._writes_a_question():
            return
        self._empty_chat = Chat([])
        self._reads_parts = True
        self._reads_parts = self._writes_a_question()

    def _marked(self, chat: Chat, messages: list[Message], prompt: bool) -> str:
        variables = {"documents": None, **self.variables, **(chat.variables or {})}
        variables["tools"] = chat.tools or self.variables.get("tools")
        if self._reads_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        elif chat.null_content:
            messages = [
                m | {"content": None} if "tool_calls" in m and not m["content"] else m
                for m in messages
            ]
        try:
            text = self._template.render(variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(
                f"the chat template refuses this chat ({error}). "
                "Mend the record, or name another template with data.chat_template=FILE."
            ) from None
        # A character is at least a byte, so this refuses early what would be refused later.
        check_length(utf8_bytes=len(text))
        return text


def _cues(syntax: nodes.Template) -> set[str]:
    """Return the texts that a template looks for within other text, such as `/no_think`."""
    sought = [
        test.expr for test in syntax.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")
    ]
    for call in syntax.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in ("startswith", "endswith"):
            sought += call.args
    texts = {str(node.value) for node in sought if isinstance(node, nodes.Const)}
    # A bare name is the key of a mapping, as in `'content' in message`.
    return {text for text in texts if any(map(str.isalpha, text)) and not text.isidentifier()}


def made_up_calls(count: int) -> Message:
    function = {"name": "f", "arguments": {}}
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def check_messages(messages: list[Message]) -> None:
    check_length(utf8_bytes=sum(len(message["content"]) for message in messages))
    if any(_TAG in m["content"] or HOLE in m["content"] for m in messages):
        raise BadRecord("a message holds the noncharacters U+FDD0 to U+FDD3. Remove them.")


def flagged_spans(text: str, write: Callable[[Callable[[Message], Message]], str]) -> list[Span]:
    """Return where the flagged parts of some messages lie in `text`.

    `write` must write that text again, with the function that it is given applied to them.
    """
    # A mark at the very edge of a content would keep the template from trimming it.
    for mark in (_with_marks, lambda message: _with_marks(message, trims=True)):
        pieces = re.split(f"([{_PART_OPENS}{_PART_CLOSES}])", write(mark))
        marks = pieces[1::2]
        are_paired = marks == [_PART_OPENS, _PART_CLOSES] * (len(marks) // 2)
        if are_paired and "".join(pieces[::2]) == text:
            return _every_second(pieces[::2])
    raise BadRecord(
        "the chat template rewrites a turn whose parts have flags, so that they cannot be "
        "found. Flag whole turns, or name another template with data.chat_template=FILE."
    )


def _every_second(pieces: list[str]) -> list[Span]:
    edges = list(accumulate(map(len, pieces)))
    return list(zip(edges[::2], edges[1::2], strict=False))


def _with_marks(message: Message, trims: bool = False) -> Message:
    """Put marks around the flagged parts. With `trims`, none goes into the spaces at the ends."""
    marked = dict(message)
    for name, ranges in message.get(FLAGGED_PARTS, {}).items():
        text = message.get(name, "")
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
        if pieces:
            marked[name] = "".join([*pieces, text[at:]])
    return marked


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
