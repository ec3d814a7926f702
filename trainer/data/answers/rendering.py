"""Writes each answer after its prompt, as one document."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from trainer.data.answers.answer import Answer, Reply
from trainer.data.answers.record import as_turns, is_assistant
from trainer.data.answers.transcripts import is_rendered_prompt
from trainer.data.chat.form import ChatForm, trained_turns
from trainer.data.chat.targets import Outcome, render_joined, render_turns, render_whole
from trainer.data.chat.text import TextDocument
from trainer.data.chat.thoughts import reasoning_of
from trainer.data.records.fields import (
    FLAGGED_PARTS,
    BadRecord,
    Chat,
    Completion,
    Message,
    check_text,
)
from trainer.data.records.ledger import Issue
from trainer.data.records.pretokenized import Tokens

_THINK = "<think>"
_STAND_IN = "Placeholder"


class Draft(NamedTuple):
    """An answer's document before it is tokenized."""

    answer: Answer
    content: TextDocument | Tokens
    opens: bool = False  # whether it needs the tokenizer's start token
    closes: bool = False  # whether it needs the end token


class Renderer(NamedTuple):
    form_of: Callable[[Chat], ChatForm]
    header: str  # by which a prompt that the template has written is known
    is_scored: bool
    joins_turns: bool

    def render(self, answers: list[Answer], are_sampled: bool) -> tuple[list[Draft], set[Issue]]:
        """Return the documents of the answers that have one, and what the template leaves out."""
        replies = [answer for answer in answers if isinstance(answer.content, Reply)]
        writer = _ReplyWriter(self, replies, are_sampled)
        drafts = []
        for answer in answers:
            try:
                draft = self._draft(answer, writer, are_sampled)
                if draft and isinstance(draft.content, TextDocument):
                    check_text(draft.content.text)
            except BadRecord as error:
                raise answer.origin.error(error) from None
            drafts += [draft] if draft else []
        return drafts, writer.issues

    def _draft(self, answer: Answer, writer: "_ReplyWriter", is_sampled: bool) -> Draft | None:
        content = answer.content
        if isinstance(content, Tokens):
            return Draft(answer, content)
        if isinstance(content, Reply):
            document = writer.document(content, answer.is_truncated)
            return Draft(answer, document) if document else None
        return self._continued(answer, content) if is_sampled or content[1].strip() else None

    def _continued(self, answer: Answer, content: Completion) -> Draft:
        prompt, said = content
        is_rendered = is_rendered_prompt(prompt, self.header)
        if is_rendered and not answer.is_truncated:
            form = self.form_of(Chat([]))
            said = _stopped(form, said)
            if self.is_scored:
                ending = form.endings.answer
                said = said.removesuffix(ending.stop) + ending.written
        document = TextDocument(prompt + said, [], []) if self.is_scored else _after(prompt, said)
        return Draft(answer, document, True, not (is_rendered or answer.is_truncated))


class _ReplyWriter:
    """Writes the replies of one example. They share a prompt, and so the switch for reasoning."""

    def __init__(self, renderer: Renderer, answers: list[Answer], are_sampled: bool) -> None:
        self._renderer = renderer
        self._are_sampled = are_sampled
        replies = [answer.content for answer in answers if isinstance(answer.content, Reply)]
        self._turns = [turn for reply in replies for turn in reply.turns if is_assistant(turn)]
        # Only then is a text all that was sampled. Otherwise a server has taken it apart.
        self._are_raw = all(map(_is_only_text, replies))
        self._any_ends = not all(answer.is_truncated for answer in answers)
        self._thinks = cache(partial(_any_thinks, self._turns))
        self._frame: tuple[Chat, tuple[str, str] | None] | None = None
        self.issues: set[Issue] = set()

    def document(self, reply: Reply, is_truncated: bool) -> TextDocument | None:
        form = self._renderer.form_of(reply.prompt)
        prompt = reply.prompt._replace(messages=[*map(_as_context, reply.prompt.messages)])
        if self._renderer.is_scored:
            chat = prompt._replace(messages=reply.prompt.messages + reply.turns)
            has_answer = trained_turns(Chat(reply.turns))
            return self._only(render_whole(form, chat)) if has_answer else None
        # Answers that are all cut off may be within a thought that their prompt opened.
        if self._thinks(form) or self._any_ends:
            prompt = form.thoughts.switched(prompt, self._thinks(form))
        if self._are_sampled and _is_only_text(reply):
            text = reply.turns[0]["content"]
            if (self._are_raw and not self._renderer.joins_turns) or not text.strip():
                return self._as_sampled(form, prompt, text, is_truncated)
        document = self._templated(form, prompt._replace(messages=prompt.messages + reply.turns))
        return _cut_off(form, document, reply.turns[-1]) if document and is_truncated else document

    def _templated(self, form: ChatForm, chat: Chat) -> TextDocument | None:
        outcome = (render_joined if self._renderer.joins_turns else render_turns)(form, chat)
        if len(outcome.documents) > 1:
            outcome = render_joined(form, chat)
            self.issues.add(Issue.JOINED)
        if not (document := self._only(outcome)) or not document.trained:
            return None
        end = max(stop for _, stop in document.trained)
        # As one turn, it is one document however its first token meets its prompt's last.
        turns = [(start, end) for start, _ in document.turns[:1]]
        return TextDocument(document.text[:end], document.trained, turns)

    def _only(self, outcome: Outcome) -> TextDocument | None:
        self.issues.update(outcome.issues)
        return outcome.documents[0] if outcome.documents else None

    def _as_sampled(
        self, form: ChatForm, chat: Chat, text: str, is_truncated: bool
    ) -> TextDocument | None:
        """A template may trim or rewrite an answer, so it writes only the prompt of this one."""
        if self._frame is None or self._frame[0] != chat:
            self._frame = chat, self._prompt_and_opening(form, chat)
        if not (frame := self._frame[1]):
            return None
        prompt, opening = frame
        tail = form.thoughts.tail(prompt)
        if tail.is_open and text.lstrip().startswith(_THINK):  # The server has repeated that tag.
            text = text.lstrip().removeprefix(_THINK).removeprefix(prompt.rpartition(_THINK)[2])
        is_thought = (self._are_raw and self._thinks(form)) or (is_truncated and tail.is_open)
        has_opening = text.startswith(opening) or form.endings.leading_special.match(text)
        if not (is_thought or has_opening or (is_truncated and not text)):
            text = opening + text
        return _after(prompt, text if is_truncated else _stopped(form, text))

    def _prompt_and_opening(self, form: ChatForm, chat: Chat) -> tuple[str, str] | None:
        """Return the generation prompt, and what the model writes before an answer's text."""
        messages = chat.messages + as_turns(_STAND_IN, "assistant")
        if not (document := self._only(render_turns(form, chat._replace(messages=messages)))):
            return None
        start = (document.turns or document.trained)[0][0]
        return document.text[:start], document.text[start:].partition(_STAND_IN)[0]


def _as_context(message: Message) -> Message:
    message = {name: value for name, value in message.items() if name != FLAGGED_PARTS}
    return message | {"weight": 0} if is_assistant(message) else message


def _is_only_text(reply: Reply) -> bool:
    turn = reply.turns[0]
    has_more = reasoning_of(turn) or turn.get("tool_calls") or FLAGGED_PARTS in turn
    return len(reply.turns) == 1 and not has_more and turn.get("weight") != 0


def _any_thinks(turns: list[Message], form: ChatForm) -> bool:
    return any(form.thoughts.reasons(t) or t["content"].lstrip().startswith(_THINK) for t in turns)


def _after(prompt: str, said: str) -> TextDocument:
    spans = [(len(prompt), len(prompt) + len(said))] if said else []
    return TextDocument(prompt + said, spans, spans)


def _stopped(form: ChatForm, said: str) -> str:
    """Add the stop token, unless the text has one."""
    stops = tuple(filter(None, (*form.endings.stops, form.template.variables.get("eos_token"))))
    if said.rstrip().endswith(stops):
        return said.rstrip()
    return said + (form.endings.answer.stop or form.endings.answer.generated)


def _cut_off(form: ChatForm, document: TextDocument, last: Message) -> TextDocument:
    """Take away all that the template has added to close the last turn."""
    text = document.text
    said = last["content"].strip() or reasoning_of(last).strip()
    if not (said or last.get("tool_calls")):
        return document
    body = text.removesuffix(next(filter(text.endswith, form.endings.stops), ""))
    end = len(body)
    if not last.get("tool_calls") and (at := body.rfind(said, document.trained[-1][0])) >= 0:
        end = at + len(said)
    trained, turns = (
        [(start, min(stop, end)) for start, stop in spans if start < end]
        for spans in (document.trained, document.turns)
    )
    return TextDocument(text[:end], trained, turns)
