"""A chat template with all that made-up chats show about it."""

from functools import cached_property
from typing import Any

from trainer.data.chat.endings import Endings
from trainer.data.chat.template import BLANK_ANSWER, HOLE, QUESTION, ChatTemplate
from trainer.data.chat.thoughts import Thoughts
from trainer.data.records.fields import REASONING_FIELDS, Chat
from trainer.data.tokenizer import Tokenizer


class ChatForm:
    """How one model's chats are written. `variables` are those of `data.chat_template_kwargs`."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, variables: dict[str, Any] | None = None
    ) -> None:
        self.template = ChatTemplate(source, tokenizer.named_tokens | (variables or {}))
        self.endings = Endings(self.template, tokenizer)

    @cached_property
    def thoughts(self) -> Thoughts:
        return Thoughts(self.template)

    @cached_property
    def opening(self) -> str:
        """What the model writes between its generation prompt and the text of an answer."""
        return self._after_prompt if self._writes_prompt else ""

    @cached_property
    def lacks_prompt(self) -> bool:
        """Whether an answer has a header, but the template writes none when asked for a prompt."""
        return not self._writes_prompt and bool(self._after_prompt.strip())

    @property
    def _writes_prompt(self) -> bool:
        return self.template.probe(QUESTION, prompt=True) != self.template.probe(QUESTION)

    @property
    def _after_prompt(self) -> str:
        prompt = self.template.probe(QUESTION, prompt=True)
        before, is_found, _ = self.template.probe(QUESTION, BLANK_ANSWER).partition(HOLE)
        return before[len(prompt) :] if prompt and is_found and before.startswith(prompt) else ""

    def readable(self, chat: Chat) -> Chat:
        """Return the chat with all reasoning where the template looks for it."""
        read = self.thoughts.readable
        messages = [read(m) if m["role"] == "assistant" else m for m in chat.messages]
        return chat._replace(messages=messages)

    def without_frame(self, turn: str) -> str:
        """Remove from a rendered turn what the template writes around every answer."""
        said = turn.removeprefix(self.opening).removesuffix(self.endings.answer.generated)
        return self.endings.special.sub(" ", said)


def trained_turns(chat: Chat) -> list[int]:
    """The assistant's turns that say something, and that no flag marks as context."""
    fields = ("tool_calls", *REASONING_FIELDS)
    return [
        n
        for n, message in enumerate(chat.messages)
        if message["role"] == "assistant" and message.get("weight") != 0
        if message["content"].strip() or any(map(message.get, fields))
    ]
