"""Counts whatever in a source is not trained on as it stands, so that the user can be told."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

_OTHER_TEMPLATE = "Name a template that writes them with data.chat_template=FILE."


class Issue(Enum):
    """Each value holds the sentence, the unit that it counts, and the way out."""

    ANSWER = "the chat template leaves out text of {}", "trained turn", _OTHER_TEMPLATE
    REASONING = (
        "the chat template leaves out the reasoning of {}",
        "trained turn",
        "It needs data.turns=each, no enable_thinking=false, and a template that lets the model "
        "reason, which data.chat_template=FILE names.",
    )
    SECOND_THOUGHT = (
        "the chat template's prompt closes the thought, so the reasoning of {} is trained as a "
        "second one",
        "turn",
        "If the template has a switch for reasoning, set it in data.chat_template_kwargs.",
    )
    CALLS = (
        "left out {} with tool calls that the chat template does not write",
        "chat",
        f"{_OTHER_TEMPLATE} If it writes only a turn's first call, give each call its own turn.",
    )
    ARGUMENTS = (
        "left out {} with tool arguments that the chat template does not write",
        "chat",
        _OTHER_TEMPLATE,
    )
    RESULTS = (
        "left out {} with tool results that the chat template does not write",
        "chat",
        _OTHER_TEMPLATE,
    )
    NO_PROMPT = (
        "kept {} as context, as the chat template has no prompt before the first question",
        "turn",
        "",
    )
    EMPTIED = "dropped {} from training that the chat template leaves empty", "turn", ""
    SYSTEM = "the chat template leaves out the system prompt of {}", "chat", _OTHER_TEMPLATE
    TOOLS = "the chat template leaves out the tool definitions of {}", "chat", _OTHER_TEMPLATE
    DOCUMENTS = "the chat template leaves out the documents of {}", "chat", _OTHER_TEMPLATE
    RESULTS_TRAINED = (
        "the chat template puts tool results within the trained turns of {}",
        "chat",
        "To train on the calls alone, set data.turns=each.",
    )
    QUESTIONS = "the chat template leaves out the user's text of {}", "chat", _OTHER_TEMPLATE
    EMPTY_TURN = "{} of the assistant had nothing to train on", "empty turn", ""
    MARKED_RECORD = (
        "dropped {} that a field such as 'label' marks as not to be learned",
        "record",
        "",
    )
    MARKED_TURN = "kept {} as context, as a field such as 'weight' or 'train' asks", "turn", ""
    MARKED_PART = "kept parts of {} as context, as their flags ask", "turn", ""
    MARKED_CONTEXT = "trained on text of {} too, as a field such as 'train' asks", "other turn", ""
    RAW_ARGUMENTS = "kept the arguments of {} as text, as they are no JSON object", "tool call", ""
    NO_QUESTION = (
        "data.field leaves out the question of {}, so the model sees only answers",
        "record",
        "To train on both, replace data.field with 'data.fields={prompt:A,completion:B}'.",
    )
    UNREAD = (
        "left out the 'instruction', 'input', 'context' or 'history' beside the prompt of {}",
        "record",
        "To train on it, write it into the question. Beside a prompt, data.fields takes an input.",
    )
    ABSENT = "a column that data.fields names is absent from {}", "record", ""
    HALF_PAIR = "left out {} with an empty answer", "pair", ""
    EQUAL_ANSWERS = "left out {} whose two answers are equal", "pair", ""
    TWO_PROMPTS = "the two answers of {} follow different prompts", "pair", ""
    EMPTY_GROUP = "left out {} with no rollout", "group", ""
    EMPTY_ROLLOUT = "left out {} with no token to train on", "rollout", "Their rewards still count."
    EQUAL_REWARDS = "every advantage is 0 in {}, as when all rewards are equal", "group", ""
    LONE_ROLLOUT = (
        "the advantage is 0 in {} of only one rollout",
        "group",
        "A group's rollouts have the same 'group', or are neighbours with the same prompt.",
    )
    NAME_REUSED = (
        "kept {} apart from an earlier one that has the same 'group' and another prompt",
        "group",
        "",
    )
    EARLIER_TURNS = (
        "kept the assistant's turns before the last question of {} as context",
        "rollout",
        "If they were sampled too, give the messages before them as 'prompt'.",
    )
    UNREAD_PROMPT = (
        "left out the 'prompt' or 'system' of {}, whose answers follow another",
        "record",
        "",
    )
    JOINED = (
        "the chat template rewrites earlier turns, so the answers of {} are trained as it writes "
        "the whole chat",
        "prompt",
        "To train on the sampled tokens of a rollout, write them as 'input_ids'.",
    )


# A chat with one of these would teach a wrong call, or an answer that comes from nowhere.
LEFT_OUT = (Issue.CALLS, Issue.ARGUMENTS, Issue.RESULTS)
# Each of these is a record or an example that is not trained on.
DROPPED = (*LEFT_OUT, Issue.MARKED_RECORD, Issue.HALF_PAIR, Issue.EQUAL_ANSWERS, Issue.EMPTY_GROUP)


class Tally(NamedTuple):
    """How often an issue occurred, and where it did first."""

    records: int
    file: int
    place: str


@dataclass
class Ledger:
    place: tuple[int, str] = (0, "")  # the file number and line of the record being read
    issues: dict[Issue, Tally] = field(default_factory=dict)

    def count(self, issue: Issue, place: tuple[int, str] | None = None) -> None:
        tally = self.issues.get(issue) or Tally(0, *(place or self.place))
        self.issues[issue] = tally._replace(records=tally.records + 1)


def sentences(issues: dict[Issue, Tally], files: list[str]) -> list[str]:
    """Return a sentence for each issue, with its count and the first record that has it."""
    lines = []
    for issue in filter(issues.get, Issue):
        what, unit, advice = issue.value
        count, file, place = issues[issue]
        first = f"first in {files[file]}, {place}"
        lines.append(f"{what.format(counted(count, unit))} ({first}). {advice}".strip())
    return lines


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
