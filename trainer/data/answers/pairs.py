"""Reads a record with a chosen and a rejected answer."""

import re
from collections.abc import Sequence

from trainer.data.answers import transcripts
from trainer.data.answers.answer import Answer, Answers, Reply, essentials
from trainer.data.answers.record import (
    Record,
    Said,
    answer_start,
    as_turns,
    is_assistant,
    up_to_last_answer,
)
from trainer.data.records import numbers
from trainer.data.records.fields import BadRecord, Completion, Message, MissingField, plain
from trainer.data.records.layouts import PAIR_FIELDS, pair_fields
from trainer.data.records.ledger import Issue, counted
from trainer.data.records.pretokenized import is_list

_NAMES_A_PROMPT = re.compile(r"(.*[_ ])?(prompt|question|instruction|query|problem|context)s?")
_NO_PROMPT = "no field 'prompt'"


def read_pair(record: Record) -> Answers | None:
    """Return None for a record that is marked as not to be learned."""
    names = pair_fields(record.fields) or pair_fields(record.given)
    if names is None:
        raise MissingField("no fields 'chosen' and 'rejected'")
    if not record.is_learned():
        return None
    sides = [record.said(record.fields.get(name, ""), name) for name in names]
    texts = [side for side in sides if isinstance(side, str)]
    if not all(sides):
        return Answers("pair", [])
    contents = _of_texts(record, texts) if len(texts) == 2 else _of_turns(record, sides)
    answers = [
        Answer(content, _values(record, side), record.origin)
        for side, content in enumerate(contents)
    ]
    return Answers("pair", answers)


def _values(record: Record, side: int) -> numbers.Values:
    """A column has one value for both answers, or a list with an entry for each."""
    own = {}
    for name in record.columns:
        own[name] = numbers.column(record.given, name)
        if is_list(own[name]):
            if len(both := numbers.listed(own[name], name)) != 2:
                raise BadRecord(
                    f"the field {name!r} has {counted(len(both), 'value')}. Write one number for "
                    "the pair, or a list of two: for the chosen and for the rejected answer."
                )
            own[name] = both[side]
    return numbers.values_of(own, record.columns, None)


def _of_texts(record: Record, texts: list[str]) -> Sequence[Completion | Reply]:
    question = record.question()
    if isinstance(question, str) and transcripts.awaits_answer(question):
        texts = [text if text.startswith(question) else question + text for text in texts]
    are_transcripts = all(map(transcripts.is_transcript, texts))
    if are_transcripts and record.has_template:
        return _of_chats(record, [transcripts.transcript_turns(text) for text in texts])
    shared = transcripts.shared_prompt(texts[0], texts[1], record.header)
    # Elsewhere, answers that start with their prompt may be repeating it.
    is_copied = are_transcripts or transcripts.is_rendered_prompt(shared, record.header)
    if question is None or is_copied:
        if not is_copied:
            _refuse_unknown_prompt(record, shared)
        return [Completion(shared, text[len(shared) :]) for text in texts]
    prompt = record.prompt(question)
    if isinstance(prompt, str):
        return [Completion(prompt, text) for text in texts]
    return [Reply(prompt, as_turns(text, "assistant")) for text in texts]


def _refuse_unknown_prompt(record: Record, shared: str) -> None:
    """Two plain strings may hold their prompt, or it may stand in a field of another name."""
    others = {plain(name) for name in record.given} - {*sum(PAIR_FIELDS, ())}
    others -= {*map(plain, record.columns)}
    may_be_elsewhere = any(map(_NAMES_A_PROMPT.fullmatch, others)) or (others and not shared)
    if may_be_elsewhere and not record.has_no_prompt:
        raise MissingField(_NO_PROMPT)


def _of_turns(record: Record, sides: list[Said]) -> list[Reply]:
    turns = [up_to_last_answer(as_turns(side, "assistant")) for side in sides]
    if not all(turns):
        return []
    wholes = [own for own in turns if not is_assistant(own[0])]
    if wholes:
        given = record.said(record.fields.get("prompt", ""), "prompt")
        prompt = [] if isinstance(given, str) else given
        # An answer alone gets the prompt of the other, if the record has no messages for one.
        borrowed = prompt or wholes[0][: answer_start(wholes[0])]
        chats = [record.whole_chat(prompt if own in wholes else borrowed, own) for own in turns]
        return _of_chats(record, chats)
    question = record.question()
    if question is None:
        if all(map(is_assistant, turns[0])):
            raise MissingField(_NO_PROMPT)
        return _of_chats(record, turns)  # They start with a greeting.
    prompt = as_turns(question, "user")
    chats = [record.whole_chat(prompt, own) for own in turns]
    if all(len(chat) == len(prompt) + len(own) for chat, own in zip(chats, turns, strict=True)):
        asked = record.chat(prompt)
        return [Reply(asked, own) for own in turns]
    return _of_chats(record, chats)


def _of_chats(record: Record, chats: list[list[Message]]) -> list[Reply]:
    """The answers start where the two chats part."""
    chats = [up_to_last_answer(chat) for chat in chats]
    chosen, rejected = map(essentials, chats)
    last = min(len(chosen), len(rejected)) - 1
    parting = next((n for n in range(last) if chosen[n] != rejected[n]), last)
    if parting and all(is_assistant(chat[parting]) for chat in chats):
        return [record.reply(chat, parting) for chat in chats]
    starts = [answer_start(chat) for chat in chats]
    if chosen[: starts[0]] != rejected[: starts[1]]:
        record.ledger.count(Issue.TWO_PROMPTS)
    return [record.reply(chat, start) for chat, start in zip(chats, starts, strict=True)]
