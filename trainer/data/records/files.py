"""Tells what form a file has, and reads it as records or as one text."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data.kinds import KINDS, suffix
from trainer.data.records.columnar import columnar_records
from trainer.data.records.decoding import text_blocks
from trainer.data.records.fields import is_used, named_columns, plain
from trainer.data.records.json_files import json_records, unwrapped
from trainer.data.records.layouts import is_message, is_read
from trainer.data.records.tables import column_names, lines_of, table_records
from trainer.data.sources.cards import NO_OPTIONS, ReaderOptions
from trainer.errors import InputError


class Form(Enum):
    TEXT = auto()
    JSON = auto()
    TABLE = auto()
    COLUMNAR = auto()


class Contents(NamedTuple):
    """A text file has one record, which is an iterator over blocks of its text."""

    form: Form
    records: Iterator[tuple[str, Any]]  # each with its place in the file


def contents(
    file: Path,
    raw: BinaryIO,
    data: DataConfig,
    is_optional: bool,
    options: ReaderOptions,
    further_fields: Collection[str] = (),
) -> Contents:
    """`is_optional` marks a table that a folder holds beside other data. `further_fields` are
    read beside those of texts and chats."""

    def needed(column: str) -> bool:
        return is_read(column, data) or plain(column) in further_fields

    form, records = _contents(file, raw, data, is_optional, options, needed)
    if columns := options.columns:
        records = ((place, {c: row[c] for c in columns if c in row}) for place, row in records)
    return Contents(form, records)


def _contents(
    file: Path,
    raw: BinaryIO,
    data: DataConfig,
    is_optional: bool,
    options: ReaderOptions,
    needed: Callable[[str], bool],
) -> Contents:
    kind = KINDS.get(suffix(file))
    if kind == "parquet" or suffix(file) == ".arrow":
        return Contents(Form.COLUMNAR, columnar_records(file, raw, kind == "parquet", needed))
    is_named = data.encoding != DataConfig.encoding
    blocks = text_blocks(
        file, raw, data.encoding if is_named else options.encoding or data.encoding
    )
    if options.field:
        return Contents(Form.JSON, _in_field(file, blocks, options.field))
    head = next(blocks, "")
    blocks = chain([head], blocks)
    has_names = data.field or named_columns(data)
    may_be_json = kind in (None, "table") or data.format == "chat" or has_names
    if kind == "json" or (may_be_json and re.match(r'[\s\[]*\{\s*"', head)):
        return Contents(Form.JSON, _json(file, blocks, data))
    # data.format=text asks for a table with no column `text` as it stands.
    may_be_whole = (
        data.format == "text" and not has_names and not (is_optional or options.column_names)
    )
    if kind == "table" and (not may_be_whole or "text" in column_names(head)):
        return Contents(Form.TABLE, table_records(file, blocks, needed, options))
    if options.sample_by != "document":
        return Contents(Form.JSON, _samples(file, blocks, options))
    return Contents(Form.TEXT, iter([("", blocks)]))


def count_records(
    file: Path, data: DataConfig, most: int, options: ReaderOptions = NO_OPTIONS
) -> int:
    """Count a file's records as `data.max_records` does, and stop at `most`."""
    with file.open("rb") as raw:
        return sum(1 for _ in islice(contents(file, raw, data, False, options).records, most))


def _samples(
    file: Path, blocks: Iterator[str], options: ReaderOptions
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each line or each paragraph of a text as a record."""
    lines = ((n, line) for n, line in enumerate(lines_of(file, blocks), 1) if line)
    if options.sample_by == "line":
        for number, line in lines:
            text = line if options.keep_linebreaks else line.removesuffix("\n")
            yield f"line {number}", {"text": text}
        return
    for is_gap, run in groupby(lines, key=lambda numbered: numbered[1] == "\n"):
        if not is_gap:
            numbers, texts = zip(*run, strict=True)
            yield f"line {numbers[0]}", {"text": "".join(texts).removesuffix("\n")}


def _in_field(file: Path, blocks: Iterator[str], field: str) -> Iterator[tuple[str, Any]]:
    """Yield the records of a file that is one JSON object. It is read whole."""
    try:
        records = json.loads("".join(blocks))[field]
    except (ValueError, LookupError, TypeError, RecursionError):
        records = None
    if not isinstance(records, list):
        raise InputError(
            f"{file} is not a JSON object with a list of records in {field!r}, as its data set's "
            "card says. Load the data set with the datasets library, call save_to_disk, and give "
            "that folder."
        )
    for number, record in enumerate(records, 1):
        yield f"record {number}", record


def _json(file: Path, blocks: Iterator[str], data: DataConfig) -> Iterator[tuple[str, Any]]:
    is_content = partial(is_used, data=data)
    gathers = data.field is None and data.format != "text"
    for place, value in json_records(file, blocks, is_content, lambda v: gathers and is_message(v)):
        for record in unwrapped(value, is_content):
            yield place, record
