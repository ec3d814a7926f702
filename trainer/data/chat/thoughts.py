"""Finds how a chat template reads and writes reasoning."""

import re
from typing import Any, NamedTuple

from trainer.data.chat.template import HOLE, QUESTION, ChatTemplate, made_up_calls
from trainer.data.chat.text import Span, common_prefix
from trainer.data.records.fields import FLAGGED_PARTS, REASONING_FIELDS, Chat, Message

_OPENS = "<think>"
_CLOSES = "</think>"
_SWITCHES = ("enable_thinking", "thinking")
_ANSWER = {"role": "assistant", "content": "Yes"}
_OPEN_TAG = re.compile(r"<(\w+)>\s*\Z")
_LONGEST_TAIL = 200  # characters


class Tail(NamedTuple):
    """The thought with which a prompt ends."""

    start: int  # the prompt's length if there is none
    is_open: bool = False
    is_closed: bool = False


class Parted(NamedTuple):
    """A message with its reasoning in a field, and the text that stood around that reasoning."""

    message: Message
    opener: str = ""
    closer: str = ""


class Thoughts:
    """The fields that a template reads, its switch, and the text that it puts around a thought."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._switch = next(filter(self._is_switch, _SWITCHES), None)
        self._fields: list[str] = []
        self._opener = ""
        self._closer = ""
        self._compile()
        # Some templates write a thought only before a tool call.
        for name in REASONING_FIELDS:
            for message in (_ANSWER, made_up_calls(1)):
                if name not in self._fields:
                    self._probe(name, message)
        if not self._closer:
            self._guess_frame()
        self._compile()
        self._field = (self._fields or REASONING_FIELDS)[0]

    def switched(self, chat: Chat, is_on: bool) -> Chat:
        """Return the chat with the template's switch set, unless the data sets it."""
        if self._switch is None or self._switch in self._template.variables:
            return chat
        return chat._replace(variables={self._switch: is_on} | (chat.variables or {}))

    def reasons(self, message: Message) -> bool:
        """Whether the message has reasoning, and there is a way to write it."""
        can_write = self._closer or self._fields or _CLOSES in message["content"]
        return bool(can_write and reasoning_of(self.parted(message).message))

    def readable(self, message: Message) -> Message:
        """Return an assistant's message with its reasoning where the template looks for it."""
        if not self._fields or any(map(message.get, self._fields)):
            return message
        return self.parted(message).message

    def parted(self, message: Message) -> Parted:
        flagged = message.get(FLAGGED_PARTS)
        if name := _reasoning_field(message):
            moved = message | {self._field: message[name]}
            if flagged:
                moved[FLAGGED_PARTS] = flagged | {self._field: flagged.get(name, [])}
            return Parted(moved)
        content = message["content"]
        if _CLOSES not in content:
            return Parted(message)
        before, _, after = content.partition(_CLOSES)
        thought = before.lstrip().removeprefix(_OPENS).lstrip()
        # A model whose prompt opens the thought writes only its end.
        lacks_opener = _CLOSES in self._closer and _OPENS not in before
        if not (before.lstrip().startswith(_OPENS) or lacks_opener):
            return Parted(message)
        start = len(before) - len(thought)
        end = start + len(thought.rstrip())
        answer = len(content) - len(after.lstrip())
        moved = message | {"content": content[answer:]}
        if end > start:
            moved[self._field] = content[start:end]
        if flagged:
            moved[FLAGGED_PARTS] = {
                self._field: _within(flagged["content"], start, end),
                "content": _within(flagged["content"], answer, len(content)),
            }
        return Parted(moved, "" if lacks_opener else content[:start], content[end:answer])

    def tail(self, prompt: str) -> Tail:
        found = self._tail.search(prompt, max(len(prompt) - _LONGEST_TAIL, 0))
        if found is None:
            return Tail(len(prompt))
        is_open = found[0].strip() in (_OPENS, self._opener.strip())
        return Tail(found.start(), is_open, not is_open)

    def generated(self, parted: Parted, tail: Tail) -> str:
        """Return a turn's reasoning, unless the switch has closed the thought in its prompt."""
        return "" if tail.is_closed and self._switch else reasoning_of(parted.message).strip()

    def is_whole(self, said: str, reasoning: str, tail: Tail) -> bool:
        """Whether a turn holds its reasoning, and closes the thought that its prompt opens."""
        if not self._closer or not (reasoning or tail.is_open):
            return True
        thought, is_closed, _ = said.partition(self._closer.strip())
        return bool(is_closed) and reasoning in thought

    def written(self, parted: Parted, prompt: str, tail: Tail) -> str:
        """Return the thought as the model generates it after this prompt."""
        reasoning = self.generated(parted, tail)
        if not self._closer or not (reasoning or tail.is_open):
            return ""
        opener = parted.opener or self._opener
        closer = parted.closer or self._closer
        if tail.is_open:
            opener = opener.partition(prompt[tail.start :])[2]
        return opener + reasoning + closer

    def is_second(self, message: Message, prompt: str) -> bool:
        """Whether the turn's thought follows one that its prompt has closed."""
        tail = self.tail(prompt)
        return tail.is_closed and bool(self.written(self.parted(message), prompt, tail))

    def after_empty_thought(self, text: str, start: int) -> int:
        found = self._empty.match(text, start)
        return found.end() if found else start

    def _is_switch(self, name: str) -> bool:
        on, off = (self._prompt({name: value}) for value in (True, False))
        return on != off

    def _prompt(self, variables: dict[str, Any], message: Message = _ANSWER) -> str:
        return self._template.prompt_before(message, variables)

    def _compile(self) -> None:
        opens = "|".join(re.escape(text.strip()) for text in (_OPENS, self._opener) if text)
        closes = "|".join(re.escape(text.strip()) for text in (_CLOSES, self._closer) if text)
        # Another closer than the usual one may be the very header of a turn.
        self._tail = re.compile(rf"(?:(?:{opens})\s*(?:{closes})?|{_CLOSES})\s*\Z")
        self._empty = re.compile(rf"\s*(?:{opens})?\s*(?:{closes})\s*")

    def _probe(self, name: str, message: Message) -> None:
        """Compare a turn that has reasoning under this name with one that has none."""
        on = {self._switch: True} if self._switch else {}
        thinking = self._template.probe(QUESTION, message | {name: HOLE}, variables=on)
        if HOLE not in thinking:
            return
        self._fields.append(name)
        plain = self._template.probe(QUESTION, message, variables=on)
        prompt = self._prompt(on, message)
        header = prompt[: self.tail(prompt).start]
        start = min(common_prefix(header, text) for text in (thinking, plain))
        opener, _, rest = thinking[start:].partition(HOLE)
        answer = plain[self.after_empty_thought(plain, start) :]
        closer = rest.removesuffix(answer)
        if not self._closer and opener.strip() and closer.strip() and closer != rest:
            self._opener = opener
            self._closer = closer

    def _guess_frame(self) -> None:
        """A template that writes no thought may still open one in its prompt, or cut one out."""
        on = {self._switch: True} if self._switch else {}
        tag = _OPEN_TAG.search(self._prompt(on))
        if tag and (tag[1] == "think" or f"<{tag[1]}>" not in self._answered(on)):
            self._opener = tag[0]
            self._closer = f"\n</{tag[1]}>\n\n" if tag[0].endswith("\n") else f"</{tag[1]}>"
        elif _OPENS in self._template.source or _CLOSES in self._template.source:
            self._opener = f"{_OPENS}\n"
            self._closer = f"\n{_CLOSES}\n\n"

    def _answered(self, variables: dict[str, Any]) -> str:
        return self._template.probe(QUESTION, _ANSWER, variables=variables)


def reasoning_of(message: Message) -> str:
    name = _reasoning_field(message)
    return message[name] if name else ""


def without_reasoning(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _reasoning_field(message: Message) -> str | None:
    for name in REASONING_FIELDS:
        if isinstance(text := message.get(name), str) and text.strip():
            return name
    return None


def _within(ranges: list[Span], start: int, end: int) -> list[Span]:
    return [(max(low, start) - start, min(high, end) - start) for low, high in ranges]
