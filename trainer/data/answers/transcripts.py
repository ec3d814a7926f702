"""Chats that are written as one string: in Anthropic's form, or by the model's own template."""

import re
from itertools import groupby

from trainer.data.chat.text import common_prefix
from trainer.data.records.fields import Message

_ANSWER_MARK = "\n\nAssistant:"
_MARKS = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_OPENS_TRANSCRIPT = re.compile(r"\s*Human:")
# A generation prompt may go on after its header with tags, such as those of a thought.
_AFTER_HEADER = re.compile(r"\s*(<.*>)?\s*", re.DOTALL)
_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)


def is_transcript(text: str) -> bool:
    return bool(_OPENS_TRANSCRIPT.match(text)) and _ANSWER_MARK in text


def awaits_answer(text: str) -> bool:
    return is_transcript(text) and text.rstrip().endswith(_ANSWER_MARK)


def transcript_turns(text: str) -> list[Message]:
    """Consecutive turns of one speaker become one, since many templates refuse them."""
    _, *pieces = _MARKS.split(text)
    turns = zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True)
    return [
        {
            "role": "user" if speaker == "Human" else "assistant",
            "content": "\n\n".join(said for _, said in run if said),
        }
        for speaker, run in groupby(turns, key=lambda turn: turn[0])
    ]


def is_rendered_prompt(text: str, header: str) -> bool:
    """Whether the text ends as a generation prompt does, whose `header` precedes any answer."""
    if not header or header not in text:
        return False
    return bool(_AFTER_HEADER.fullmatch(text.rpartition(header)[2]))


def shared_prompt(chosen: str, rejected: str, header: str) -> str:
    """Return what both start with, up to the last header of an answer, or else in whole words."""
    shared = chosen[: common_prefix(chosen, rejected)]
    if is_transcript(shared):
        return shared[: shared.rindex(_ANSWER_MARK) + len(_ANSWER_MARK)]
    if header and header in shared:
        return shared[: len(shared) - len(shared.rpartition(header)[2].lstrip("\n"))]
    words = _WORDS.match(shared)
    return words[0] if words else ""
