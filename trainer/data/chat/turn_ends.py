"""What a tokenizer's chat templates write at the end of a turn, and between two turns."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.chat.endings import Endings
from trainer.data.chat.form import ChatForm
from trainer.data.chat.template import BLANK_ANSWER, BLANK_QUESTION, HOLE, ChatTemplate
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokenizer_files import DEFAULT
from trainer.errors import InputError


def end_of_turn_tokens(tokenizer: Tokenizer, templates: dict[str, str]) -> list[int]:
    """Return the special tokens that these templates write to end an assistant's turn."""
    endings = _endings(tokenizer, templates, None)
    return _ids(tokenizer, [stop for one in endings for stop in one.written_stops])


def stop_tokens(
    tokenizer: Tokenizer, templates: dict[str, str], variables: dict[str, Any] | None
) -> list[int]:
    """Return the tokens with which a model that is trained on chats ends its turns."""
    endings = _endings(tokenizer, templates, variables)
    return _ids(tokenizer, [stop for one in endings for stop in one.stops])


def may_end_turns(data: DataConfig, tokenizer: Tokenizer, chats: bool | None) -> bool:
    """Token files may hold chats too, which only a template that the user named can tell."""
    return bool(tokenizer.files and (chats is not False or data.chat_template))


def trained_stop_tokens(
    data: DataConfig, tokenizer: Tokenizer, templates: dict[str, str], chats: bool | None
) -> list[int]:
    """Return the tokens with which a run's data ends its documents and its turns."""
    end = tokenizer.eos_id if data.eos_id is None else data.eos_id
    stops = [] if end is None else [end]
    if may_end_turns(data, tokenizer, chats):
        stops += stop_tokens(tokenizer, templates, data.chat_template_kwargs)
    return list(dict.fromkeys(stops))


def answer_header(tokenizer: Tokenizer, templates: dict[str, str]) -> str:
    """Return what stands between a question and any answer, by which a rendered chat is known."""
    with suppress(InputError):
        probe = ChatTemplate(templates.get(DEFAULT, ""), tokenizer.named_tokens).probe
        texts = (probe(BLANK_QUESTION, prompt=True), probe(BLANK_QUESTION, BLANK_ANSWER))
        return os.path.commonprefix([text.partition(HOLE)[2] for text in texts]).strip()
    return ""


def writes_end_token(tokenizer: Tokenizer, templates: dict[str, str]) -> bool:
    """Whether a template may write the tokenizer's end token anywhere in a chat."""
    end_token = tokenizer.named_tokens.get("eos_token")
    if end_token is None:
        return False
    is_named = any(end_token in text or "eos_token" in text for text in templates.values())
    return is_named or tokenizer.eos_id in end_of_turn_tokens(tokenizer, templates)


def _endings(
    tokenizer: Tokenizer, templates: dict[str, str], variables: dict[str, Any] | None
) -> Iterator[Endings]:
    # Training uses no other templates than these two.
    for name in sorted(templates.keys() & {DEFAULT, "tool_use"}):
        with suppress(InputError):  # A template that does not compile has rendered nothing.
            yield ChatForm(templates[name], tokenizer, variables).endings


def _ids(tokenizer: Tokenizer, stops: list[str]) -> list[int]:
    ids = {text: token for token, text in tokenizer.added_tokens.items()}
    return [ids[stop] for stop in dict.fromkeys(stops) if stop in ids]
