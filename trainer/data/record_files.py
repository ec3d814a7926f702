"""Tells what form a file has, and reads it as records or as one text."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.config.schema import DataConfig
from trainer.data.columnar import columnar_records
from trainer.data.decoding import text_blocks
from trainer.data.fields import is_used, named_columns
from trainer.data.layouts import is_message, is_read
from trainer.data.records import json_records, unwrapped
from trainer.data.sources import KINDS, suffix
from trainer.data.tables import column_names, table_records


class Form(Enum):
    TEXT = auto()
    JSON = auto()
    TABLE = auto()
    COLUMNAR = auto()


class Contents(NamedTuple):
    """A text file has one record, which is an iterator over blocks of its text."""

    form: Form
    records: Iterator[tuple[str, Any]]  # each with its place in the file


def contents(file: Path, raw: BinaryIO, data: DataConfig, is_optional: bool = False) -> Contents:
    """`is_optional` marks a table that a folder holds beside other data."""
    kind = KINDS.get(suffix(file))
    needed = partial(is_read, data=data)
    if kind == "parquet" or suffix(file) == ".arrow":
        return Contents(Form.COLUMNAR, columnar_records(file, raw, kind == "parquet", needed))
    blocks = text_blocks(file, raw, data.encoding)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    has_names = data.field or named_columns(data)
    may_be_json = kind in (None, "table") or data.format == "chat" or has_names
    if kind == "json" or (may_be_json and re.match(r'[\s\[]*\{\s*"', head)):
        return Contents(Form.JSON, _json(file, blocks, data))
    # data.format=text asks for a table with no column `text` as it stands.
    may_be_whole = data.format == "text" and not has_names and not is_optional
    if kind == "table" and (not may_be_whole or "text" in column_names(head)):
        return Contents(Form.TABLE, table_records(file, blocks, needed))
    return Contents(Form.TEXT, iter([("", blocks)]))


def count_records(file: Path, data: DataConfig, most: int) -> int:
    """Count a file's records as `data.max_records` does, and stop at `most`."""
    with file.open("rb") as raw:
        return sum(1 for _ in islice(contents(file, raw, data).records, most))


def _json(file: Path, blocks: Iterator[str], data: DataConfig) -> Iterator[tuple[str, Any]]:
    is_content = partial(is_used, data=data)
    gathers = data.field is None and data.format != "text"
    for place, value in json_records(file, blocks, is_content, lambda v: gathers and is_message(v)):
        for record in unwrapped(value, is_content):
            yield place, record
