"""Writes all trained turns of a chat, in time that grows in step with their number.

Rendering each turn's whole history takes quadratic time. Two shortcuts avoid that, and each is
checked against some renderings of the whole history. Neither is taken for a chat with a cue.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from trainer.data.chat.form import ChatForm
from trainer.data.chat.template import BLANK_ANSWER, BLANK_QUESTION, HOLE
from trainer.data.chat.text import common_prefix, shifted
from trainer.data.chat.turns import Turn, generated_turn, prompt_of
from trainer.data.records.fields import FLAGGED_PARTS, REASONING_FIELDS, BadRecord, Chat, Message

TURN_LIMIT = 4096  # trained turns in a chat
SLOW_TURN_LIMIT = 128  # if each of them needs a rendering of its whole history
_FEW_TURNS = 4  # Up to here, that is the faster way.
_NOT_PLAIN = {"tool_calls", FLAGGED_PARTS, *REASONING_FIELDS}


class _Frames(NamedTuple):
    """The text that a template puts around questions and answers that are only text."""

    asked: str  # after an earlier question
    answered: str  # after an earlier answer
    prompted: str  # after the last question
    opening: str  # generated before an answer
    closing: str  # generated after it


class _Edit(NamedTuple):
    """A turn whose prompt is given by how it differs from that of the turn before."""

    kept: int  # characters of that prompt
    turn: Turn


def generated_turns(form: ChatForm, chat: Chat, turns: list[int]) -> Iterator[Turn]:
    """Yield these turns. The template's switch for reasoning follows each of them."""
    fresh = {turn: turn - previous - 1 for previous, turn in pairwise([-1, *turns])}
    reasons = [form.thoughts.reasons(chat.messages[turn]) for turn in turns]
    # The switch may change the system prompt, so each setting has a history of its own.
    streams = {}
    for setting in set(reasons):
        own = [turn for turn, is_on in zip(turns, reasons, strict=True) if is_on == setting]
        streams[setting] = _alike(form, form.thoughts.switched(chat, setting), own, fresh)
    return (next(streams[setting]) for setting in reasons)


def plain_turns(form: ChatForm, chat: Chat, turns: list[int]) -> Iterator[Turn] | None:
    """Return the turns if the template writes each question and answer verbatim, in one frame."""
    frames = _frames(form)
    if frames is None or _has_cue(form, chat):
        return None
    return _in_frames(form, frames, form.thoughts.switched(chat, False), turns)


def check_turns(count: int, limit: int, when: str = "") -> None:
    if count > limit:
        raise BadRecord(
            f"{when}a chat has a limit of {limit:,} trained turns, and this one has {count:,}. "
            "Split it, or set data.turns=joined."
        )


def _has_cue(form: ChatForm, chat: Chat) -> bool:
    """Whether a question may steer the template, which can change a few prompts and no others."""
    questions = (m["content"] for m in chat.messages if m["role"] == "user")
    return any(cue in question for question in questions for cue in form.template.cues)


def _alike(form: ChatForm, chat: Chat, turns: list[int], fresh: dict[int, int]) -> Iterator[Turn]:
    edits = None
    if len(turns) > _FEW_TURNS and not _has_cue(form, chat):
        with suppress(BadRecord):  # A template may refuse an excerpt, and accept the whole.
            edits = _from_excerpts(form, chat, turns, fresh)
    if edits is None:
        check_turns(len(turns), SLOW_TURN_LIMIT, "with this chat template, ")
        yield from (_from_whole(form, chat, turn, fresh[turn]) for turn in turns)
        return
    prompt = ""
    for kept, turn in edits:
        prompt = prompt[:kept] + turn.prompt
        yield turn._replace(prompt=prompt)


def _from_whole(form: ChatForm, chat: Chat, turn: int, fresh: int = 0) -> Turn:
    return generated_turn(form, chat, chat.messages[:turn], chat.messages[turn], fresh)


def _from_excerpts(
    form: ChatForm, chat: Chat, turns: list[int], fresh: dict[int, int]
) -> list[_Edit] | None:
    """Change each prompt as new messages change the prompt of an excerpt of the latest ones.

    Return None if the whole history gives another turn. It is rendered for the 2nd, 4th, 8th, …
    and last one, and a wrong change of the history stays in every later prompt.
    """
    messages = chat.messages
    first = _from_whole(form, chat, turns[0], fresh[turns[0]])
    edits = [_Edit(0, first._replace(whole=""))]
    prompt = first.prompt
    for count, (previous, turn) in enumerate(pairwise(turns), start=2):
        near = _excerpt(messages, previous, turn)
        old = prompt_of(form, chat, near)
        new = generated_turn(
            form, chat, near + messages[previous:turn], messages[turn], fresh[turn]
        )
        same = common_prefix(old, new.prompt)
        if not prompt.endswith(old[same:]):
            return None
        kept = len(prompt) - len(old) + same
        added = new.prompt[same:]
        prompt = prompt[:kept] + added
        new = Turn(prompt, new.said, new.hidden, shifted(new.asked, kept - same))
        if count.bit_count() == 1 or turn == turns[-1]:
            true = _from_whole(form, chat, turn, fresh[turn])
            if true._replace(whole="") != new:
                return None
            new = true
        edits.append(_Edit(kept, new._replace(prompt=added)))
    return edits


def _excerpt(messages: list[Message], previous: int, turn: int) -> list[Message]:
    """Return the messages before `previous` whose text those up to `turn` may change."""

    def last(role: str, before: int) -> int:
        return next((n for n in range(before - 1, -1, -1) if messages[n]["role"] == role), -1)

    question = last("user", previous)
    answer = last("assistant", previous)
    asked = last("user", answer)
    if asked < 0:
        return messages[:previous]
    lead = messages[: _preamble_length(messages)]
    # Many templates drop the reasoning since a question once the next question follows.
    if asked == question and any(m["role"] == "user" for m in messages[previous:turn]):
        return lead + messages[question:previous]
    return [*lead, messages[asked], *messages[answer:previous]]


def _preamble_length(messages: list[Message]) -> int:
    return next(n for n, m in enumerate(messages) if m["role"] not in ("system", "developer"))


@lru_cache(maxsize=4)
def _frames(form: ChatForm) -> _Frames | None:
    """Return the frames, if they give the true turns of a made-up chat."""
    blank = form.template.made_up(BLANK_QUESTION, BLANK_ANSWER, BLANK_QUESTION)
    blank = form.thoughts.switched(blank, False)
    roles = ("user", "assistant") * 3
    said = [{"role": role, "content": f"Text {n}."} for n, role in enumerate(roles)]
    chat = form.thoughts.switched(form.template.made_up(*said), False)
    turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    with suppress(BadRecord):
        turn = generated_turn(form, blank, blank.messages, BLANK_ANSWER)
        pieces = turn.prompt.split(HOLE)[1:] + turn.said.split(HOLE)
        if len(pieces) != len(_Frames._fields):
            return None
        frames = _Frames(*pieces)
        framed = _in_frames(form, frames, chat, turns) or ()
        if [one[:4] for one in framed] == [_from_whole(form, chat, n)[:4] for n in turns]:
            return frames
    return None


def _in_frames(
    form: ChatForm, frames: _Frames, chat: Chat, turns: list[int]
) -> Iterator[Turn] | None:
    """Read every prompt off the last, which must consist of the messages and the frames."""
    messages = chat.messages
    first = _preamble_length(messages)
    for n, message in enumerate(messages[: turns[-1] + 1]):
        is_in_order = n < first or message["role"] == ("user", "assistant")[(n - first) % 2]
        has_more = not _NOT_PLAIN.isdisjoint(message) or "</think>" in message["content"]
        if has_more or not is_in_order:
            return None
    last = _from_whole(form, chat, turns[-1])
    text = last.prompt
    answer = messages[turns[-1]]["content"]
    answers = (frames.opening + said + frames.closing for said in (answer, answer.strip()))
    if last.said not in answers or not text.endswith(frames.prompted):
        return None
    # If the history has another frame than generation, it may also trim in another way.
    keeps_history = frames.asked == frames.prompted + frames.opening
    end = len(text) - len(frames.prompted)
    found = {}
    for n in range(turns[-1] - 1, first - 1, -1):
        is_answer = (n - first) % 2
        frame = frames.asked if is_answer else frames.answered if n > first else ""
        content = messages[n]["content"]
        if is_answer and not keeps_history and content != content.strip():
            return None
        if not text.endswith(frame + content, 0, end):
            content = content.strip()
            if not text.endswith(frame + content, 0, end):
                return None
        end -= len(frame) + len(content)
        found[n] = end, content

    def framed(turn: int) -> Turn:
        end, content = found[turn]
        return Turn(text[:end] + frames.prompted, frames.opening + content + frames.closing, [], [])

    return (last if turn == turns[-1] else framed(turn) for turn in turns)
