"""What chat templates write at the end of a turn, and between two turns."""

from contextlib import suppress

from trainer.data.chat.template import ChatTemplate
from trainer.data.records.fields import BadRecord
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokenizer_files import DEFAULT
from trainer.errors import InputError


def end_of_turn_tokens(tokenizer: Tokenizer, templates: dict[str, str]) -> list[int]:
    """Return the special tokens that close an assistant's turn under these templates."""
    tokens = []
    # Training uses no other templates than these two.
    for name in sorted(templates.keys() & {DEFAULT, "tool_use"}):
        try:
            template = ChatTemplate(templates[name], tokenizer.named_tokens, tokenizer.specials)
        except InputError:  # A template that does not compile has rendered nothing.
            continue
        endings = [ending.rstrip() for ending in template.endings()]
        for ids, _ in tokenizer.encode(endings, offsets=False):
            if len(ids) and ids[-1] in tokenizer.added_tokens:
                tokens.append(int(ids[-1]))
    return tokens


def answer_header(tokenizer: Tokenizer, templates: dict[str, str]) -> str:
    """Return the text by which a rendered chat is known, or "" if there is none."""
    with suppress(InputError, BadRecord):
        source = templates.get(DEFAULT, "")
        return ChatTemplate(source, tokenizer.named_tokens, tokenizer.specials).answer_header()
    return ""


def writes_end_token(tokenizer: Tokenizer, templates: dict[str, str]) -> bool:
    """Whether a template may write the tokenizer's end token anywhere in a chat."""
    end_token = tokenizer.named_tokens.get("eos_token")
    if end_token is None:
        return False
    is_named = any(end_token in text or "eos_token" in text for text in templates.values())
    return is_named or tokenizer.eos_id in end_of_turn_tokens(tokenizer, templates)
