"""Writes one turn as the model would generate it: its generation prompt, and what follows."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from trainer.data.chat.form import ChatForm
from trainer.data.chat.template import BLANK_ANSWER, HOLE, QUESTION, flagged_spans
from trainer.data.chat.text import Span, common_prefix, shifted, without
from trainer.data.chat.thoughts import Parted, without_reasoning
from trainer.data.records.fields import FLAGGED_PARTS, BadRecord, Chat, Message


class Turn(NamedTuple):
    prompt: str
    said: str  # up to and including the stop token
    hidden: list[Span]  # of `said`: what flags or {% generation %} tags keep from training
    asked: list[Span]  # of `prompt`: what flags ask to be trained
    whole: str = ""  # all messages so far, as the template writes them


class _Said(NamedTuple):
    text: str
    hidden: list[Span]
    whole: str


def generated_turn(
    form: ChatForm, chat: Chat, before: list[Message], message: Message, fresh: int = 0
) -> Turn:
    """Return `message` as the turn that follows `before`, with the chat's tools and variables.

    The last `fresh` of the messages before it are those whose flagged parts go with this turn.
    """
    prompt = prompt_of(form, chat, before)
    asked = asked_spans(prompt, before, fresh, lambda marked: prompt_of(form, chat, marked))
    if form.lacks_prompt and message.get("tool_calls"):  # A call may have a header of its own.
        prompt = prompt[: common_prefix(prompt, form.template.render(chat, [*before, message]))]
    parted = form.thoughts.parted(message)
    said, hidden, whole = _said(form, chat, before, prompt, message, parted)
    if FLAGGED_PARTS in message:

        def write(mark: Callable[[Message], Message]) -> str:
            marked = parted._replace(message=mark(parted.message))
            return _said(form, chat, before, prompt, mark(message), marked).text

        hidden = hidden + flagged_spans(said, write)
    return Turn(prompt, said, hidden, asked, whole)


def prompt_of(form: ChatForm, chat: Chat, before: list[Message]) -> str:
    """Return the generation prompt. Where there is none, the turn's header stands for it."""
    if form.lacks_prompt:
        return _before_turn(form, chat, before)
    if any(message["role"] == "user" for message in before):
        return form.template.render(chat, before, prompt=True)
    if before:
        with suppress(BadRecord):
            return form.template.render(chat, before, prompt=True)
    return _before_turn(form, chat, before)


def asked_spans(
    text: str, messages: list[Message], fresh: int, render: Callable[[list[Message]], str]
) -> list[Span]:
    """Return the parts of the last `fresh` messages that a flag asks to train on."""
    flagged = {
        n
        for n in range(len(messages) - fresh, len(messages))
        if FLAGGED_PARTS in messages[n] and messages[n]["role"] != "assistant"
    }
    if not flagged:
        return []
    return flagged_spans(
        text, lambda mark: render([mark(m) if n in flagged else m for n, m in enumerate(messages)])
    )


def _said(
    form: ChatForm, chat: Chat, before: list[Message], prompt: str, message: Message, parted: Parted
) -> _Said:
    thoughts = form.thoughts
    tail = thoughts.tail(prompt)
    has_calls = bool(message.get("tool_calls"))
    bare = without_reasoning(parted.message)
    # With its reasoning, the turn would not continue a prompt that closes the thought.
    given = bare if tail.is_closed else message
    whole, tagged = form.template.render_tagged(chat, [*before, given])
    reasoning = thoughts.generated(parted, tail)
    start = len(prompt)
    thought = ""
    if not (whole.startswith(prompt) and thoughts.is_whole(whole[start:], reasoning, tail)):
        # The template writes the turn otherwise than it is generated, so only its answer is taken.
        thought = thoughts.written(parted, prompt, tail)
        if given != bare:
            whole, tagged = form.template.render_tagged(chat, [*before, bare])
        start = _start_of_turn(form, chat, before, whole, (prompt, prompt[: tail.start]))
        if thought or tail.is_closed:
            start = thoughts.after_empty_thought(whole, start)
    said = thought + form.endings.closed(whole[start:], has_calls)
    hidden = []
    if tagged is not None:
        first = len(whole) - len(whole[start:].lstrip())
        own = [(low, high) for low, high in tagged if high > first]
        last = len(said.removesuffix(_stop_of(form, said))) - len(thought) + start
        hidden = shifted(without([(first, last)], own), len(thought) - start)
        hidden = [(low, high) for low, high in hidden if low < high] if own else [(0, len(said))]
    return _Said(said, hidden, whole if given == message and not thought else "")


def _stop_of(form: ChatForm, said: str) -> str:
    return next((stop for stop in form.endings.stops if said.endswith(stop)), "")


def _start_of_turn(
    form: ChatForm, chat: Chat, before: list[Message], whole: str, prompts: tuple[str, ...]
) -> int:
    """Return where the last turn starts in `whole`, whose history may differ from the prompt's."""
    for prompt in prompts:
        if whole.startswith(prompt):
            return len(prompt)
    head = _before_turn(form, chat, before)
    if not whole.startswith(head):
        raise _not_found()
    return len(head)


def _before_turn(form: ChatForm, chat: Chat, before: list[Message]) -> str:
    """Return what the template writes before a finished turn, up to the end of its header."""

    def without_thought(text: str) -> str:
        return text[: form.thoughts.tail(text).start]

    text, tagged = form.template.render_tagged(chat, [*before, BLANK_ANSWER])
    head, is_found, _ = text.rpartition(HOLE)
    if not is_found:
        raise _not_found()
    if form.lacks_prompt:
        end = next((low for low, high in tagged or () if low <= len(head) < high), len(head))
        return without_thought(head[:end])
    variables = chat.variables
    header = without_thought(form.template.probe(QUESTION, prompt=True, variables=variables))
    probed = form.template.probe(QUESTION, BLANK_ANSWER, variables=variables).partition(HOLE)[0]
    opening = without_thought(probed)[len(header) :] if probed.startswith(header) else ""
    return without_thought(head).removesuffix(opening)


def _not_found() -> BadRecord:
    return BadRecord(
        "an assistant's turn cannot be found in what the chat template makes of this chat. Name "
        "another template with data.chat_template=FILE, or give one with {% generation %} tags "
        "and set data.turns=joined."
    )
