"""Answers as they are read from records, before a template writes them."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from trainer.data.records.fields import REASONING_FIELDS, Chat, Completion, Message
from trainer.data.records.numbers import Origin, Values
from trainer.data.records.pretokenized import Tokens

Unit = Literal["pair", "group"]


class Reply(NamedTuple):
    """The turns that follow a prompt. The first and the last are the assistant's."""

    prompt: Chat
    turns: list[Message]


class Answer(NamedTuple):
    content: Completion | Reply | Tokens
    values: Values
    origin: Origin
    is_truncated: bool = False  # The sampler stopped it, so it has no stop token.

    def prompt_key(self) -> int:
        """Return a digest that answers to the same prompt share, in any file and any run."""
        content = self.content
        prompt: Any
        if isinstance(content, Tokens):
            assert content.trained is not None
            prompt = content.ids[: content.trained.argmax()].tolist()
        elif isinstance(content, Reply):
            chat = content.prompt
            prompt = essentials(chat.messages), chat.tools, chat.variables
        else:
            prompt = content.prompt or content.completion
        text = json.dumps(prompt, sort_keys=True, default=str)
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


class Answers(NamedTuple):
    """What one record holds. A pair has its chosen answer first, or none if it lacks either."""

    unit: Unit
    answers: list[Answer]
    is_whole: bool = True  # otherwise it is one rollout, whose group may have further records
    group: str | None = None


def essentials(messages: Sequence[Message]) -> list[list[Any]]:
    """Return what the messages say, without their flags and other tools' fields."""
    names = ("role", "content", "tool_calls", *REASONING_FIELDS)
    return [[message.get(name) for name in names] for message in messages]
