"""Counts whatever in a source is not trained on as it stands, so that the user can be told."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

_OTHER_TEMPLATE = "Name a template that writes them with data.chat_template=FILE."


class Event(Enum):
    """What happened, to what unit, and what to do. The cache stores the names."""

    ANSWER = "the chat template leaves out text of {}", "trained turn", _OTHER_TEMPLATE
    REASONING = "the chat template leaves out the reasoning of {}", "trained turn", _OTHER_TEMPLATE
    CALLS = "the chat template leaves out tool calls of {}", "trained turn", _OTHER_TEMPLATE
    ARGUMENTS = "the chat template leaves out tool arguments of {}", "trained turn", _OTHER_TEMPLATE
    EMPTIED = "dropped {} from training that the chat template leaves empty", "turn", ""
    SYSTEM = "the chat template leaves out the system prompt of {}", "chat", _OTHER_TEMPLATE
    TOOLS = "the chat template leaves out the tool definitions of {}", "chat", _OTHER_TEMPLATE
    DOCUMENTS = "the chat template leaves out the documents of {}", "chat", _OTHER_TEMPLATE
    RESULTS = "the chat template leaves out tool results of {}", "chat", _OTHER_TEMPLATE
    RESULTS_TRAINED = (
        "the chat template puts tool results within the trained turns of {}",
        "chat",
        "To train on the calls alone, give a data.chat_template with {% generation %} tags.",
    )
    QUESTIONS = "the chat template leaves out the user's text of {}", "chat", _OTHER_TEMPLATE
    EMPTY_TURN = "{} of the assistant had nothing to train on", "empty turn", ""
    MARKED_RECORD = (
        "dropped {} that a field such as 'label' marks as not to be learned",
        "record",
        "",
    )
    MARKED_TURN = "kept {} as context, as a field such as 'weight' or 'train' asks", "turn", ""
    MARKED_CONTEXT = "only the assistant is trained, but the flags ask for {} too", "other turn", ""
    SECOND_SYSTEM = "left out the field 'system' of {} with another system prompt", "chat", ""
    RAW_ARGUMENTS = "kept the arguments of {} as text, as they are no JSON object", "tool call", ""
    NO_QUESTION = (
        "data.field leaves out the question of {}, so the model sees only answers",
        "record",
        "To train on both, give them as 'prompt' and 'completion', and leave data.field out.",
    )


class Correction(Enum):
    """Where records are read otherwise than by version 0.1.0. Only a resumed run is told."""

    ARGUMENTS = "tool arguments are written as the chat template needs them"
    NULLS = "the nulls with which Parquet pads a record are left out"
    FLAGS = "records and turns that are marked as not to be learned are not trained on"
    MESSAGE_LIST = "a list of messages is a chat"
    FIELDS = "fields that were ignored are read"
    TOOL_TEMPLATE = "chats with tools get the template tool_use"
    EMPTIED = "a turn that the chat template leaves empty is not trained on"


@dataclass
class Ledger:
    place: tuple[int, str] = (0, "")  # of the record at hand: its file's number, and its line
    events: dict[str, dict[str, Any]] = field(default_factory=dict)
    corrections: set[Correction] = field(default_factory=set)

    def count(self, event: Event) -> None:
        self.events.setdefault(event.name, {"count": 0, "first": self.place})["count"] += 1


def sentences(events: dict[str, dict[str, Any]], files: list[str]) -> list[str]:
    """One for each kind of event, with its count and the first record that has it."""
    lines = []
    for event in Event:
        if seen := events.get(event.name):
            (what, unit, advice), (file, place) = event.value, seen["first"]
            first = f"first in {files[file]}, {place}"
            lines.append(f"{what.format(counted(seen['count'], unit))} ({first}). {advice}".strip())
    return lines


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
