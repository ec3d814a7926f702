"""The parts that pairs and rollouts have in common: a prompt, and turns that follow it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.answers.answer import Reply, essentials
from trainer.data.answers.transcripts import is_rendered_prompt
from trainer.data.records import flags, vendors
from trainer.data.records.fields import (
    CHAT_FIELDS,
    BadRecord,
    Chat,
    Completion,
    Message,
    brief,
    parsed,
    plain,
)
from trainer.data.records.files import Form
from trainer.data.records.layouts import (
    VARIABLES,
    is_learned,
    is_message,
    looks_like_a_chat,
    read_record,
)
from trainer.data.records.ledger import Issue, Ledger
from trainer.data.records.messages import filled_fields
from trainer.data.records.numbers import Origin
from trainer.data.records.pretokenized import is_list

PROMPTS = ("prompt", "question", "instruction", "input")
_PARTS_OF_A_PROMPT = ("prompt", "instruction", "input", "context", "history")
_PREAMBLE = (*vendors.SYSTEM_FIELDS, *vendors.TOOL_FIELDS)
_REQUEST = re.compile(r'\s*\{\s*"(messages|tools)"\s*:')

Said = str | list[Message]


@dataclass(frozen=True)
class Record:
    """A record of answers. Its chats are read as those for supervised training are."""

    given: dict[str, Any]  # each field also under its lower-case name
    columns: tuple[str, ...]  # those of `loss.columns`
    data: DataConfig
    form: Form
    origin: Origin
    ledger: Ledger
    has_template: bool  # whether strings become a question and its answer
    header: str  # what that template writes before any answer

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields that are filled."""
        fields = filled_fields(self.given)
        request = fields.get("input")
        if self.form is Form.TABLE and _REQUEST.match(request or ""):
            request = parsed(request, "input")
        if isinstance(request, dict):  # OpenAI's pairs
            del fields["input"]
            fields |= filled_fields(request)
        return fields

    def is_learned(self, ignored: tuple[str, ...] = ()) -> bool:
        """A list under `loss_mask` marks tokens, and a column of the loss is no flag."""
        hidden = {*flags.REWARDS, *ignored, *map(plain, self.columns)}
        fields = {name: value for name, value in self.fields.items() if name not in hidden}
        own = {name: value for name, value in fields.items() if not is_list(value)}
        return is_learned(own, fields, self.data, self.ledger)

    def said(self, value: Any, name: str) -> Said:
        """Read a string, a message or a list of messages. In a table, the last two are JSON."""
        is_cell = self.form is Form.TABLE and isinstance(value, str)
        if is_cell and (looks_like_a_chat(value) or looks_like_a_chat(f"[{value}")):
            value = parsed(value, name)
        if isinstance(value, str):
            return value
        turns = [value] if is_message(value) else value
        if not isinstance(turns, list):
            raise BadRecord(
                f"the field {name!r} holds {brief(value)}, not a string or messages. "
                "Mend the record."
            )
        return self._messages(turns)

    @cached_property
    def conversation(self) -> list[Message]:
        """The messages under one of the names of a chat."""
        name = next((name for name in CHAT_FIELDS if name in self.fields), None)
        return self._messages(parsed(self.fields[name], name)) if name else []

    def question(self) -> Said | None:
        """Return the prompt, or None if the record has no field for one."""
        if self.conversation and not is_assistant(self.conversation[-1]):
            return self.conversation
        fields = self.fields
        name = next((name for name in PROMPTS if fields.get(name)), None)
        if name is None or self.has_no_prompt:
            return "" if self.given.keys() & PROMPTS and not self.has_no_prompt else None
        parts = {part: fields[part] for part in _PARTS_OF_A_PROMPT if fields.get(part)}
        if name != "instruction":
            parts.pop(name, None)
            prompt = self.said(fields[name], name)
            if not isinstance(prompt, str):
                return prompt
            parts["prompt"] = prompt
        content = self._read(parts | {"completion": "?"})
        return content.prompt if isinstance(content, Completion) else content.messages[:-1]

    @property
    def has_no_prompt(self) -> bool:
        """Whether the user says so, with `prompt:null` in `data.fields`."""
        return (self.data.fields or {}).get("prompt", "") is None

    def prompt(self, question: Said) -> str | Chat:
        """Return a string that the answers continue, or else the chat that they answer."""
        if not isinstance(question, str):
            return self.chat(question)
        is_rendered = is_rendered_prompt(question, self.header)
        if is_rendered or not (self.has_template or any(map(self.fields.get, _PREAMBLE))):
            system = self.chat(as_turns(question, "user")).messages[0]["content"]
            if system.strip() not in question:
                self.ledger.count(Issue.UNREAD_PROMPT)
            return question
        return self.chat(as_turns(question, "user"))

    def chat(self, messages: list[Message]) -> Chat:
        """Add the record's system prompt, tools and variables to a prompt's messages."""
        if not messages:
            raise BadRecord("an answer has no message before it. Give the record a prompt.")
        setting = {n: self.fields[n] for n in (*_PREAMBLE, *VARIABLES) if self.fields.get(n)}
        if not setting:
            return Chat(messages)
        first = {name: messages[0][name] for name in ("role", "content")}
        chat: Chat = self._read(setting | {"messages": [first]})
        return chat._replace(messages=chat.messages[:-1] + messages)

    def reply(self, messages: list[Message], start: int) -> Reply:
        return Reply(self.chat(messages[:start]), messages[start:])

    def whole_chat(self, prompt: list[Message], turns: list[Message]) -> list[Message]:
        """Put the prompt before the turns, as far as they have no copy of it."""
        known = essentials(prompt)
        own = essentials(turns)
        for at, message in enumerate(known):
            if own[:1] == [message] and own[: len(known) - at] == known[at:]:
                return prompt[:at] + turns
        if not (prompt and turns):
            return turns
        if turns[0]["role"] != "system" and not turns[0]["role"] == prompt[-1]["role"] == "user":
            return prompt + turns
        if known[-1] not in own:
            self.ledger.count(Issue.UNREAD_PROMPT)
        return turns

    def _messages(self, turns: Any) -> list[Message]:
        chat: Chat = self._read({"messages": turns})
        return chat.messages

    def _read(self, fields: dict[str, Any]) -> Any:
        return read_record(fields, self.data, self.form is Form.COLUMNAR, self.ledger)


def is_assistant(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def as_turns(said: Said, role: str) -> list[Message]:
    return [{"role": role, "content": said}] if isinstance(said, str) else said


def up_to_last_answer(messages: list[Message]) -> list[Message]:
    """What follows the assistant's last turn changes nothing that is trained."""
    last = max((n for n, message in enumerate(messages) if is_assistant(message)), default=-1)
    return messages[: last + 1]


def answer_start(messages: list[Message]) -> int:
    """Return the assistant's first turn after the last question, or an earlier one whose flag asks
    for training. The messages must end with a turn of the assistant."""
    question = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
    return next(
        n
        for n, message in enumerate(messages)
        if is_assistant(message) and (n > question or flags.is_wanted(message))
    )
