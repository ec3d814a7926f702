"""Reads a source's files as a stream of texts that are ready to tokenize."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data.answers.answer import Answers
from trainer.data.answers.assembly import Assembly, further_fields
from trainer.data.answers.encoding import Drafts
from trainer.data.answers.rendering import Renderer
from trainer.data.chat.form import ChatForm
from trainer.data.chat.targets import Outcome, render_joined, render_turns
from trainer.data.chat.template import TEMPLATE_FOR_BYTES
from trainer.data.chat.text import RenderedChat, TextDocument
from trainer.data.chat.turn_ends import answer_header
from trainer.data.kinds import KINDS, suffix
from trainer.data.records.decoding import BLOCK
from trainer.data.records.demand import Demand
from trainer.data.records.fields import (
    BadRecord,
    Chat,
    Completion,
    MissingField,
    check_text,
    encodable,
    with_plain_names,
)
from trainer.data.records.files import Form, contents
from trainer.data.records.interpreter import Interpreter
from trainer.data.records.layouts import Content
from trainer.data.records.ledger import LEFT_OUT, Ledger, sentences
from trainer.data.records.numbers import Origin, Values, values_of
from trainer.data.records.pretokenized import Tokens
from trainer.data.sources.paths import Source
from trainer.data.tokenizer import Bytes, Tokenizer
from trainer.errors import InputError

_MOST_LEFT_OUT = 0.01  # of a source's chats
# A space between two words starts a new token in every common tokenizer.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class Kind(Enum):
    """What a source holds. Each value names it in a message."""

    TEXT = "plain text"
    CHATS = "chats"
    IDS = "input_ids without labels or a mask"
    LABELLED_IDS = "input_ids with labels or a mask"
    PAIRS = "preference pairs"
    ROLLOUTS = "rollouts"
    ROLLOUTS_OF_IDS = "rollouts of input_ids"

    @property
    def has_targets(self) -> bool:
        return self not in (Kind.TEXT, Kind.IDS)

    @property
    def has_turns(self) -> bool:
        return self in (Kind.CHATS, Kind.PAIRS, Kind.ROLLOUTS)

    @property
    def unit(self) -> str | None:
        """What several answers to one prompt are called, if the source holds those."""
        units = {Kind.PAIRS: "pair", Kind.ROLLOUTS: "group", Kind.ROLLOUTS_OF_IDS: "group"}
        return units.get(self)

    @property
    def is_pretokenized(self) -> bool:
        return self in (Kind.IDS, Kind.LABELLED_IDS, Kind.ROLLOUTS_OF_IDS)


class Piece(NamedTuple):
    """A chat, a pair, a group, a document, or a piece of a long document."""

    file: int  # in the source
    place: str  # in the file
    text: str
    opens: bool  # whether the tokenizer's start token goes before it
    closes: bool  # whether the end token follows it
    tokens: Tokens | None = None  # in place of the text, for a pre-tokenized record
    is_of_text_file: bool = False  # Unlike a record, such a file may hold many documents.
    chat: RenderedChat | None = None  # in place of the text
    answers: Drafts | None = None  # likewise
    columns: tuple[Values, Origin] | None = None  # of a chat or of tokens


class _NoContent(InputError):
    """A record has no field with text or a chat."""


class Reader:
    """Reads one source."""

    def __init__(
        self,
        source: Source,
        data: DataConfig,
        tokenizer: Tokenizer,
        templates: dict[str, str],
        demand: Demand,
    ) -> None:
        self._source = source
        # Of pairs and rollouts, data.format says only that their strings stay as they are.
        self._data = replace(data, format="auto") if demand.needs_answers else data
        self._demand = demand
        self._tokenizer = tokenizer
        self._templates = templates
        self._compiled: dict[str, ChatForm] = {}
        self._chats = 0
        self._answer_header = answer_header(tokenizer, templates)
        # Whether every text so far is a record that the chat template has rendered.
        self.is_rendered = bool(source.files and self._answer_header) and data.format != "text"
        self.ledger = Ledger()
        self.notes: list[str] = []
        has_template = bool(templates) and data.format != "text"
        header = self._answer_header if has_template else ""
        self._interpreter = Interpreter(
            source, self._data, demand, self.ledger, self.notes, has_template, header
        )
        renderer = Renderer(self._form_of, header, demand.is_scored, data.turns == "joined")
        self._assembly = Assembly(renderer, demand, self.ledger)
        self.kind: Kind | None = None
        self.records = 0  # read so far, with those that were dropped
        self.empty = 0  # records with no text, or no answer
        self.bytes_read = 0

    @property
    def misfit(self) -> str | None:
        """Why the first record does not fit `data.fields`, if none does."""
        return self._interpreter.misfit

    def __iter__(self) -> Iterator[Piece]:
        yield from self._pieces()
        size = self.bytes_read
        for example in self._assembly.finish(self._source.name):
            self.bytes_read = round(size * self._assembly.progress)
            yield _piece_of(example)
        self._chats += self._assembly.examples
        issues = {issue: tally for issue, tally in self.ledger.issues.items() if issue in LEFT_OUT}
        left_out = sum(tally.records for tally in issues.values())
        if left_out > _MOST_LEFT_OUT * self._chats:
            causes = sentences(issues, [file.name for file in self._source.files])
            raise InputError(
                f"{self._source.name}: the chat template cannot write {left_out:,} of its "
                f"{self._chats:,} chats, and at most {_MOST_LEFT_OUT:.0%} may be left out. Remove "
                "them, or mend the cause:" + "".join(f"\n  {cause}" for cause in causes)
            )

    def _pieces(self) -> Iterator[Piece]:
        if not self._source.files:
            topics = islice(sample().items(), self._data.max_records)
            yield from (Piece(0, name, text, True, True) for name, text in topics)
        for number, file in enumerate(self._source.files):
            if self.records == self._data.max_records:
                return
            bytes_before = self.bytes_read
            records_before = self.records
            try:
                with file.open("rb") as raw:
                    for example in self._file(number, file, raw):
                        self.bytes_read = bytes_before + raw.tell()
                        yield example
            except _NoContent:
                # A table of licences or ratings may describe the other files of its folder.
                if file not in self._source.optional or self.records > records_before:
                    raise
                self.notes.append(
                    f"skipped {file.name}, which has no column of text or chats, and no question "
                    "with its answer."
                )
            self.bytes_read = bytes_before + file.stat().st_size

    def _file(self, number: int, file: Path, raw: BinaryIO) -> Iterator[Piece]:
        is_optional = file in self._source.optional
        form, records = contents(
            file, raw, self._data, is_optional, self._source.options, further_fields(self._demand)
        )
        if form is Form.TEXT and KINDS.get(suffix(file)) == "table":
            self.notes.append(f"{file.name} has no column 'text', and is read as it stands.")
        most = self._data.max_records
        for place, record in islice(records, None if most is None else most - self.records):
            where = f"{file}, {place}" if place else file
            try:
                if form is Form.TEXT:
                    self._interpreter.refuse_without_fields("the file is plain text")
                    self._expect(Kind.TEXT)
                    self.is_rendered = False
                    yield from self._document(number, None, _one_final_newline(record))
                else:
                    yield from self._record(number, place, record, form)
            except MissingField as error:
                raise _NoContent(
                    self._interpreter.missing(file, place, record, str(error))
                ) from None
            except BadRecord as error:
                raise InputError(f"{where}: {error}") from None
            except RecursionError:
                raise InputError(
                    f"{where}: the record is nested too deeply. Mend or remove it."
                ) from None
            self.records += 1

    def _expect(self, kind: Kind) -> None:
        if kind is Kind.TEXT and self._data.format == "chat":
            raise BadRecord("this is plain text, but data.format=chat. Use data.format=auto.")
        if self.kind is not None and self.kind is not kind:
            both = " and ".join(sorted((self.kind.value, kind.value)))
            raise BadRecord(
                f"{both} meet here in one source. Keep them in separate files, and "
                "mix those: data.path=[{path:a,weight:0.7},{path:b,weight:0.3}]."
            )
        self.kind = kind

    def _record(self, number: int, place: str, record: Any, form: Form) -> Iterator[Piece]:
        self.ledger.place = number, place
        content = self._interpreter.content(number, place, record, form)
        if isinstance(content, Answers):
            yield from self._answers(content)
        elif self._demand.columns and content is not None:
            yield from self._with_columns(number, place, content, with_plain_names(record))
        elif isinstance(content, list):
            yield from self._pretokenized(number, place, content)
        elif isinstance(content, str):
            if content:  # An empty cell may stand among chats too.
                self._expect(Kind.TEXT)
            if self.is_rendered and content.strip():
                self.is_rendered = bool(content.partition(self._answer_header)[2].strip())
            yield from self._document(number, place, [encodable(content)])
        elif content is not None:
            yield from self._chat(number, place, content)

    def _answers(self, content: Answers) -> Iterator[Piece]:
        if content.answers or self.kind is None:
            has_ids = any(isinstance(answer.content, Tokens) for answer in content.answers)
            of_groups = Kind.ROLLOUTS_OF_IDS if has_ids else Kind.ROLLOUTS
            self._expect(Kind.PAIRS if content.unit == "pair" else of_groups)
        yield from map(_piece_of, self._assembly.add(content))

    def _with_columns(
        self, number: int, place: str, content: Content, fields: dict[str, Any]
    ) -> Iterator[Piece]:
        """Columns belong to a whole record, so even a text is one example, and is never cut."""
        self.is_rendered = False
        pieces: Iterable[Piece] = ()
        if isinstance(content, list):
            pieces = self._pretokenized(number, place, [one.with_mask() for one in content])
        elif not isinstance(content, str):
            pieces = self._chat(number, place, content)
        elif content.strip():
            self._expect(Kind.TEXT)
            check_text(content)
            text = RenderedChat([TextDocument(content, [(0, len(content))], [])], is_bare=True)
            pieces = [Piece(number, place, "", False, False, chat=text)]
        else:
            self.empty += 1
        for piece in pieces:
            values = values_of(fields, self._demand.columns, piece.tokens)
            yield piece._replace(columns=(values, self._interpreter.origin()))

    def _pretokenized(self, number: int, place: str, documents: list[Tokens]) -> Iterator[Piece]:
        if documents:
            self._expect(Kind.IDS if documents[0].trained is None else Kind.LABELLED_IDS)
        # Nothing predicts a document's first token.
        kept = [one for one in documents if one.trained is None or one.trained[1:].any()]
        self.empty += not kept
        yield from (Piece(number, place, "", False, False, tokens=one) for one in kept)

    def _chat(self, number: int, place: str, content: Chat | Completion) -> Iterator[Piece]:
        self._expect(Kind.CHATS)
        self._chats += 1
        documents, issues = self._render(content)
        for issue in issues:
            self.ledger.count(issue)
        for document in documents:
            check_text(document.text)
        if documents:
            is_bare = isinstance(content, Completion) and not self._templates
            yield Piece(number, place, "", False, False, chat=RenderedChat(documents, is_bare))
        elif not any(issue in LEFT_OUT for issue in issues):
            self.empty += 1

    def _render(self, chat: Chat | Completion) -> Outcome:
        if isinstance(chat, Completion):
            if not self._templates:
                text = chat.prompt + chat.completion
                document = TextDocument(text, [(len(chat.prompt), len(text))], [])
                return Outcome([document] if chat.completion.strip() else [], [])
            turns = zip(("user", "assistant"), chat, strict=True)
            chat = Chat([{"role": role, "content": said} for role, said in turns])
        render = render_joined if self._data.turns == "joined" else render_turns
        return render(self._form_of(chat), chat)

    @property
    def writes_turns(self) -> bool:
        """Without a template, a completion merely follows its prompt."""
        return bool(self.kind and self.kind.has_turns and (self._templates or self._compiled))

    def _form_of(self, chat: Chat) -> ChatForm:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._compiled:
            self._compiled[name] = self._compile(name)
        return self._compiled[name]

    def _compile(self, name: str) -> ChatForm:
        tokenizer = self._tokenizer
        if name not in self._templates and (self._templates or not isinstance(tokenizer, Bytes)):
            names = ", ".join(self._templates)
            others = f" named 'default', only {names}" if names else ""
            raise InputError(
                f"{self._source.name} holds chats, but the tokenizer {tokenizer.name} has no chat "
                f"template{others}. Give one with data.chat_template=FILE, or use a chat model."
            )
        source = self._templates.get(name) or TEMPLATE_FOR_BYTES
        return ChatForm(source, tokenizer, self._data.chat_template_kwargs)

    def _document(self, number: int, place: str | None, parts: Iterable[str]) -> Iterator[Piece]:
        """Cut a document into pieces, which bound the tokenizer's memory and use all cores."""
        piece = partial(Piece, number, is_of_text_file=place is None)
        text = ""
        line = 1
        opens = True
        for part in parts:
            text += part
            at = 0
            while len(text) - at > BLOCK:
                gap = _LAST_GAP.match(text, at, at + BLOCK)
                cut = gap.end() if gap else text.rfind("\n", at, at + BLOCK) + 1 or at + BLOCK
                yield piece(place or f"from line {line}", text[at:cut], opens, False)
                line += text.count("\n", at, cut)
                opens = False
                at = cut + bool(gap and self._tokenizer.adds_space)
            text = text[at:]
        if opens and (not text or text.isspace()):
            self.empty += 1
        else:
            yield piece(place or f"from line {line}", text, opens, True)


def sample() -> dict[str, str]:
    """Return Python's own language reference, with a document for each topic."""
    from pydoc_data.topics import topics

    return topics


def _one_final_newline(blocks: Iterable[str]) -> Iterator[str]:
    """End the text with exactly one newline, because editors differ in how they end a file."""
    held = ""
    for block in blocks:
        text = held + block
        end = max(len(text.rstrip()), len(text) - BLOCK)
        yield text[:end]
        held = text[end:]
    yield "\n"


def _piece_of(example: Drafts) -> Piece:
    number, place, _ = example.drafts[0].answer.origin
    return Piece(number, place, "", False, False, answers=example)
