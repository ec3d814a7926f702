"""Turns users' and held-out prompts into tokens, and answers into text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainer.config.schema import Config
from trainer.data.chat.form import ChatForm
from trainer.data.chat.template import TEMPLATE_FOR_BYTES
from trainer.data.chat.turn_ends import trained_stop_tokens
from trainer.data.chat.turns import prompt_of
from trainer.data.documents import Example
from trainer.data.limits import model_context
from trainer.data.records.fields import BadRecord
from trainer.data.sequences import Dataset
from trainer.data.tokenizer import Bytes, Tokenizer, load_tokenizer
from trainer.data.tokenizer_files import DEFAULT
from trainer.errors import InputError
from trainer.hub.exported_config import exported_stop_tokens
from trainer.losses.loss import ADVANTAGE
from trainer.models.units import ModelSpec
from trainer.runs.files import Json
from trainer.training.generation.task import DEFAULT_MAX_TOKENS

T = TypeVar("T")

_TEXT_TOKENS = 64  # of held-out text, in a prompt and in what is expected after it
_LEAST_TOKENS = 64  # that an answer to a held-out prompt may take
_MOST_TOKENS = 1024


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    max_tokens: int  # unless the user gives a number
    expected: str | None = None


class Trained(NamedTuple):
    """What a run's checkpoints say of its model and data. `Manifest` describes the fields."""

    source: dict[str, Any] | None
    templates: dict[str, str]
    chats: bool | None
    data: Mapping[str, str]


@dataclass(frozen=True)
class Codec:
    """Reads and writes text as the run's export does."""

    tokenizer: Tokenizer
    form: ChatForm | None  # None unless the run trained on chats
    stops: list[int]
    context: int | None
    vocab: int
    has_text: bool  # False for token ids with no tokenizer

    @classmethod
    def of(cls, config: Config, model: ModelSpec, trained: Trained) -> "Codec":
        assert model.vocab
        tokenizer = load_tokenizer(config)
        is_bytes = isinstance(tokenizer, Bytes)
        source = trained.templates.get(DEFAULT) or TEMPLATE_FOR_BYTES * is_bytes
        is_chat = bool(trained.templates) if trained.chats is None else trained.chats
        variables = config.data.chat_template_kwargs
        taught = trained_stop_tokens(config.data, tokenizer, trained.templates, trained.chats)
        return cls(
            tokenizer,
            ChatForm(source, tokenizer, variables) if is_chat and source else None,
            exported_stop_tokens(trained.source, taught, model.vocab),
            _context(config, model),
            model.vocab,
            has_text=not is_bytes or trained.data.get("data.tokenizer") != "none",
        )

    def given(self, text: str) -> Prompt:
        if not self.has_text:
            raise InputError(
                "The run trained on token ids and names no tokenizer, so --prompt cannot be read. "
                "Add data.tokenizer=NAME_OR_FOLDER."
            )
        rendered = self._as_turn(text) if self.form else text
        tokens = next(self.tokenizer.encode([rendered], offsets=False))[0].tolist()
        opening = self.tokenizer.opening
        if not self.form and tokens[: len(opening)] != opening:
            tokens = opening + tokens
        shown = f"--prompt {text[:40]!r}{'…' * (len(text) > 40)}"
        if not tokens:
            raise InputError(f"{shown} has no token for the model to continue. Give some text.")
        if max(tokens) >= self.vocab:
            raise InputError(
                f"{shown} has the token {max(tokens)}, and the model has a vocabulary of "
                f"{self.vocab}. Leave that part of the text out."
            )
        if self.context and len(tokens) > self.context:
            raise InputError(
                f"{shown} takes {len(tokens):,} tokens, and the model has a context of "
                f"{self.context:,}. Shorten it."
            )
        return Prompt(text, tokens, DEFAULT_MAX_TOKENS)

    def _as_turn(self, text: str) -> str:
        assert self.form
        chat = self.form.template.made_up({"role": "user", "content": text})
        try:
            return prompt_of(self.form, chat, chat.messages)
        except BadRecord as error:
            raise InputError(f"--prompt cannot be written as a user's turn: {error}") from None

    def held_out(self, sets: Iterable[Dataset], count: int) -> list[Prompt]:
        """Return up to `count` different prompts, spread over the sets and over each of them."""
        prompts: dict[tuple[int, ...], Prompt] = {}
        for example in _interleaved(_examples(each, count) for each in sets):
            tokens, expected = _split(example)
            most = min(max(2 * len(expected), _LEAST_TOKENS), _MOST_TOKENS)
            said = self._text(self._until_stop(expected))
            prompts.setdefault(tuple(tokens), Prompt(self._text(tokens), tokens, most, said))
            if len(prompts) == count:
                break
        return list(prompts.values())

    def room_after(self, prompt: Prompt, wanted: int) -> int:
        """The last token of an answer takes no position."""
        room = self.context + 1 - len(prompt.tokens) if self.context else wanted
        return max(1, min(wanted, room))

    def sample(self, prompt: Prompt, answer: list[int]) -> Json:
        tokens = self._until_stop(answer)
        expected = {} if prompt.expected is None else {"expected": prompt.expected}
        return {
            "prompt": prompt.text,
            "text": self._continuation(prompt.tokens, tokens),
            **expected,
            "tokens": tokens,
            "finish_reason": "stop" if len(tokens) < len(answer) else "length",
        }

    def _until_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((n for n, token in enumerate(tokens) if token in self.stops), None)]

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens) if self.has_text else " ".join(map(str, tokens))

    def _continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """Some tokenizers drop the space before a text, which one that goes on must keep."""
        text = self._text(tokens)
        is_spaced = self._text(prompt[-1:] + tokens).endswith(" " + text)
        lost = not self.form and self.tokenizer.starts_with_space and text and is_spaced
        return " " + text if lost else text


def _context(config: Config, model: ModelSpec) -> int | None:
    """A model that has trained on longer documents than its stated context has those as its own."""
    if model.architecture and model.architecture.positions:
        return model.architecture.positions
    stated = model_context(config)
    return stated and max(stated, config.data.max_len or 0)


def _interleaved(lists: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for item in chain(*zip_longest(*lists)) if item is not None)


def _examples(data: Dataset, count: int) -> Iterator[Example]:
    """A row of text may begin with the mere end of a document, so its longest comes first."""
    sample = data.sample(count)
    sequences: Sequence[list[Example]] = sample.read_examples(0, sample.epoch_length)
    if not data.has_examples:
        sequences = [sorted(each, key=lambda example: -example.size) for each in sequences]
    return (example for example in _interleaved(sequences) if len(example.spans))


def _split(example: Example) -> tuple[list[int], list[int]]:
    """Return what precedes the first trained turn, and that turn. Text is cut in two.

    Of a pair it is the chosen answer, and of a group the best one.
    """
    advantages = example.columns.get(ADVANTAGE)
    best = 0 if advantages is None else int(advantages[np.sort(example.numbers)].argmax())
    tokens, trained = example.documents()[best]
    start = int(trained.argmax())
    if len(example.numbers) == 1 and trained[1:].all():
        start = min(len(tokens) // 2, _TEXT_TOKENS)
        end = start + _TEXT_TOKENS
    else:
        end = start + int(np.append(trained[start:], False).argmin())
    return tokens[:start].tolist(), tokens[start:end].tolist()
