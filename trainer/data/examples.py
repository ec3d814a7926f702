"""Reads a source's files as a stream of texts that are ready to tokenize."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data import columns
from trainer.data.chat import ChatTemplate, Span
from trainer.data.columnar import columnar_records
from trainer.data.decoding import BLOCK, text_blocks
from trainer.data.fields import (
    BadRecord,
    Chat,
    MissingField,
    Pair,
    check_length,
    is_used,
    named_columns,
)
from trainer.data.layouts import OPTIONAL_ROLES, is_message, is_read, read_record, with_chats
from trainer.data.ledger import Issue, Ledger
from trainer.data.records import json_records, unwrapped
from trainer.data.sources import KINDS, Source, suffix
from trainer.data.tables import column_names, later_header, table_records
from trainer.data.targets import render_targets
from trainer.data.tokenizer import Bytes, Tokenizer
from trainer.errors import InputError

_TEMPLATE_FOR_BYTES = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
)
# A space between two words starts a new token in every common tokenizer.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class Example(NamedTuple):
    """A chat, a document, or a piece of a long document."""

    file: int  # in the source
    place: str  # in the file
    text: str
    opens: bool  # whether the tokenizer's start token goes before it
    closes: bool  # whether the end token follows it
    trained: list[Span] | None = None  # None for a document, all of which is trained on


class _NoContent(InputError):
    """A record has no field with text or a chat."""


class Reader:
    """Reads one source."""

    def __init__(
        self, source: Source, data: DataConfig, tokenizer: Tokenizer, templates: dict[str, str]
    ) -> None:
        self._source = source
        self._data = data
        self._tokenizer = tokenizer
        self._templates = templates
        self._compiled: dict[str, ChatTemplate] = {}
        self._announced: set[str] = set()  # roles that a column fills unasked
        self.ledger = Ledger()
        self.documents: list[int] = []  # the number of documents or chats in each file
        self.is_chat: bool | None = None
        self.empty = 0  # records with no text, or no answer
        self.bytes_read = 0
        self.notes: list[str] = []
        self.misfit: str | None = (
            None  # why the first record does not fit data.fields, if none does
        )

    def __iter__(self) -> Iterator[Example]:
        if not self._source.files:
            yield from (Example(0, name, text, True, True) for name, text in sample().items())
        for number, file in enumerate(self._source.files):
            done = self.bytes_read
            self.documents.append(0)
            try:
                with file.open("rb") as raw:
                    for example in self._file(number, file, raw):
                        self.bytes_read = done + raw.tell()
                        self.documents[-1] += example.closes or example.trained is not None
                        yield example
            except _NoContent:
                # A table of licences or ratings may describe the other files of its folder.
                if file not in self._source.optional or self.documents[-1]:
                    raise
                self.notes.append(
                    f"skipped {file.name}, which has no column of text or chats, and no question "
                    "with its answer."
                )
            self.bytes_read = done + file.stat().st_size

    def _file(self, number: int, file: Path, raw: BinaryIO) -> Iterator[Example]:
        kind, data = KINDS.get(suffix(file)), self._data
        is_content, needed = partial(is_used, data=data), partial(is_read, data=data)
        is_columnar = kind == "parquet" or suffix(file) == ".arrow"
        records: Iterator[tuple[str, Any]]
        is_table = False
        if is_columnar:
            records = columnar_records(file, raw, kind == "parquet", needed)
        else:
            blocks = text_blocks(file, raw, self.notes)
            head = next(blocks, "")
            blocks = chain([head], blocks)
            has_names = data.field or named_columns(data)
            may_be_json = kind in (None, "table") or data.format == "chat" or has_names
            like_json = may_be_json and re.match(r'[\s\[]*\{\s*"', head)
            if kind == "json" or like_json:
                gathers = data.field is None and data.format != "text"
                records = json_records(
                    file, blocks, is_content, lambda v: gathers and is_message(v)
                )
            elif kind == "table" and self._is_read_by_column(file, head):
                records, is_table = table_records(file, blocks, needed), True
            else:
                try:
                    self._expect(is_chat=False)
                except BadRecord as error:
                    raise InputError(f"{file}: {error}") from None
                yield from self._document(number, None, _one_final_newline(blocks))
                return
        for place, record in records:
            try:
                for one in unwrapped(record, is_content):
                    try:
                        yield from self._record(number, place, one, is_columnar, is_table)
                    except MissingField as error:
                        raise _NoContent(self._missing(file, place, one, str(error))) from None
            except BadRecord as error:
                raise InputError(f"{file}, {place}: {error}") from None
            except RecursionError:
                raise InputError(
                    f"{file}, {place}: the record is nested too deeply. Mend or remove it."
                ) from None

    def _is_read_by_column(self, table: Path, head: str) -> bool:
        """Say no where `data.format=text` asks for a table with no column `text` as it stands."""
        data = self._data
        is_whole = data.format == "text" and not (data.field or named_columns(data))
        if not is_whole or table in self._source.optional or "text" in column_names(head):
            return True
        self.notes.append(f"{table.name} has no column 'text', and is read as it stands.")
        return False

    def _missing(self, file: Path, place: str, record: dict[str, Any], what: str) -> str:
        if suffix(file) in (".parquet", ".arrow"):  # The proposal needs the other columns too.
            with file.open("rb") as raw:
                record = next(columnar_records(file, raw, suffix(file) == ".parquet", bool))[1]
        hint = ""
        if KINDS.get(suffix(file)) == "table":
            hint = " The first row must name the columns."
            with file.open("rb") as raw:
                head = next(text_blocks(file, raw, []), "")
            if line := later_header(head, partial(is_read, data=self._data)):
                return f"{file}, line {line}: the columns are named here. Remove the lines above."
        return f"{file}, {place}: {columns.missing(record, self._data, what, hint)}"

    def _renamed(self, number: int, place: str, record: Any) -> Any:
        if not (self._data.fields and isinstance(record, dict)):
            return record
        if columns.absent(record, self._data):
            self.ledger.count(Issue.ABSENT)
        if (fitted := columns.renamed(record, self._data)) is not None:
            self.misfit, record = "", fitted
        elif self.misfit is None:
            self.misfit = self._missing(self._source.files[number], place, record, "")
        return columns.without(record, self._data.fields.keys() - named_columns(self._data).keys())

    def _content(
        self, number: int, place: str, record: Any, padded: bool, is_table: bool
    ) -> str | Chat | Pair | None:
        """Read a record, and name the columns that take part without being asked for."""
        data, record = self._data, self._renamed(number, place, record)
        record = with_chats(record, data) if is_table else record
        try:
            content = read_record(record, data, padded, self.ledger)
        except MissingField:
            raise
        except BadRecord as error:
            ways = (way for _, way in columns.unnamed(record, data, padded, OPTIONAL_ROLES))
            raise BadRecord("\n  ".join([str(error), *ways])) from None
        if (data.fields or is_table) and not isinstance(content, str):
            quiet = self._announced if data.fields else self._announced | {"input", "output"}
            roles = [role for role in OPTIONAL_ROLES if role not in quiet]
            for role, way in columns.unnamed(record, data, padded, roles):
                self._announced.add(role)
                self.notes.insert(0, f"{self._source.files[number].name}, {place}: {way}")
        return content

    def _expect(self, is_chat: bool) -> None:
        if not is_chat and self._data.format == "chat":
            raise BadRecord("this is plain text, but data.format=chat. Use data.format=auto.")
        if self.is_chat not in (None, is_chat):
            raise BadRecord(
                "chats and plain text meet here in one source. Keep them in separate files, and "
                "mix those: data.path=[{path:a,weight:0.7},{path:b,weight:0.3}]."
            )
        self.is_chat = is_chat

    def _record(
        self, number: int, place: str, record: Any, padded: bool, is_table: bool
    ) -> Iterator[Example]:
        self.ledger.place = number, place
        content = self._content(number, place, record, padded, is_table)
        if content != "":  # An empty cell may stand among chats too.
            self._expect(is_chat=not isinstance(content, str))
        if content is None:
            return
        if isinstance(content, str):
            yield from self._document(number, place, [_encodable(content)])
            return
        if isinstance(content, Pair) and not self._templates:
            text, is_bare = content.prompt + content.completion, True
            spans = [(len(content.prompt), len(text))] if content.completion.strip() else []
        else:
            if isinstance(content, Pair):
                turns = zip(("user", "assistant"), content, strict=True)
                content = Chat([{"role": role, "content": said} for role, said in turns])
            (text, spans), is_bare = self._render(content), False
        if spans:
            check_length(utf8_bytes=len(_encodable(text).encode()))
            yield Example(number, place, text, is_bare, is_bare, spans)
        else:
            self.empty += 1

    def _render(self, chat: Chat) -> tuple[str, list[Span]]:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._compiled:
            self._compiled[name] = self._compile(name)
        return render_targets(self._compiled[name], chat, self.ledger)

    def _compile(self, name: str) -> ChatTemplate:
        tokenizer = self._tokenizer
        if name not in self._templates and (self._templates or not isinstance(tokenizer, Bytes)):
            others = f" named 'default', only {', '.join(self._templates)}" * bool(self._templates)
            raise InputError(
                f"{self._source.name} holds chats, but the tokenizer {tokenizer.name} has no chat "
                f"template{others}. Give one with data.chat_template=FILE, or use a chat model."
            )
        source = self._templates.get(name) or _TEMPLATE_FOR_BYTES
        return ChatTemplate(source, tokenizer.named_tokens, tokenizer.specials)

    def _document(self, number: int, place: str | None, parts: Iterable[str]) -> Iterator[Example]:
        """Cut a document into pieces, which bound the tokenizer's memory and use all cores."""
        text, line, opens = "", 1, True
        for part in parts:
            text, at = text + part, 0
            while len(text) - at > BLOCK:
                gap = _LAST_GAP.match(text, at, at + BLOCK)
                cut = gap.end() if gap else text.rfind("\n", at, at + BLOCK) + 1 or at + BLOCK
                yield Example(number, place or f"from line {line}", text[at:cut], opens, False)
                line, opens = line + text.count("\n", at, cut), False
                at = cut + bool(gap and self._tokenizer.adds_space)
            text = text[at:]
        if opens and (not text or text.isspace()):
            self.empty += 1
        else:
            yield Example(number, place or f"from line {line}", text, opens, True)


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


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"the text holds {text[error.start]!a}, which is half of a character. Remove it."
        ) from None
    return text
