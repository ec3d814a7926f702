"""Reads the rows of CSV and TSV files as records, whose cells are all text."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from trainer.data.records import json_files
from trainer.data.records.fields import brief, plain
from trainer.data.records.ledger import counted
from trainer.data.sources.cards import NO_OPTIONS, ReaderOptions
from trainer.errors import InputError

_SEPARATORS = "\t;,|"  # In a tie the first wins, as a comma is the likeliest within a name.
_NO_SEPARATOR = "\x1f"  # With one column, spreadsheets differ in what they put in quotes.
_NAMED_SEPARATOR = re.compile(r'"?sep=(.)"?\n?')  # a first line that Excel understands
_TITLE_LINES = 20
_QUOTING = "A cell with a separator, a line break or a quote goes in quotes, with its own doubled."


def table_records(
    file: Path,
    blocks: Iterator[str],
    needed: Callable[[str], bool],
    options: ReaderOptions = NO_OPTIONS,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with the line on which it starts. The first row names the columns."""
    header = options.column_names or []
    for place, cells in islice(_rows(file, blocks, options), options.skipped_rows, None):
        if not header:
            header = _header(file, place, cells, needed)
        elif len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{file}, {place}: the row has {counted(len(cells), 'cell')}, but the first row "
                f"names {counted(len(header), 'column')} ({brief(header)}). Mend the row. "
                f"{_QUOTING}"
            )
        elif len(header) == 1 or _names(cells) != header:  # files joined with `cat` repeat it
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def column_names(head: str) -> set[str]:
    """Return the names in the first row of a file that starts with `head`."""
    with suppress(InputError, StopIteration):
        return set(map(plain, next(_rows(Path(), iter([head])))[1]))
    return set()


def later_header(head: str, is_content: Callable[[str], bool]) -> int | None:
    """Return the line that names the columns, if a title or a note stands above it."""
    first = column_names(head) - {""}
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES], 1):
        names = column_names(line) - {""}
        if len(names) > len(first) and any(map(is_content, names)):
            return number
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _header(file: Path, place: str, cells: list[str], needed: Callable[[str], bool]) -> list[str]:
    seen = set()
    for name in filter(needed, filter(None, map(plain, cells))):
        if name in seen:
            raise InputError(f"{file}, {place}: two columns are called {name!r}. Rename one.")
        seen.add(name)
    return _names(cells)


def _rows(
    file: Path, blocks: Iterator[str], options: ReaderOptions = NO_OPTIONS
) -> Iterator[tuple[str, list[str]]]:
    """Yield the rows that are not blank."""
    skipped = options.skipped_lines
    lines = islice(lines_of(file, blocks), skipped, None)
    while (first := next(lines, "")).isspace():
        skipped += 1
    if named := _NAMED_SEPARATOR.fullmatch(first):
        separator = named[1]
        first = "\n"
    else:
        unquoted = re.sub('"[^"]*"', "", first)
        separator = max(_NO_SEPARATOR + _SEPARATORS, key=unquoted.count)
    is_spaced = 0 < first.count(f"{separator} ") == first.count(separator)
    csv.field_size_limit(json_files.RECORD_LIMIT)
    dialect = options.dialect or {"delimiter": separator, "skipinitialspace": is_spaced}
    reader = csv.reader(chain([first], lines), strict=True, **dialect)
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _broken(file, place, str(error)) from None
        if cells is None:
            return
        if sum(map(len, cells)) > json_files.RECORD_LIMIT:
            raise json_files.too_long(file, place)
        if any(cell.strip() for cell in cells):
            yield place, cells


def lines_of(file: Path, blocks: Iterator[str]) -> Iterator[str]:
    """Split at \\n alone, and hold no line that is longer than a record may be."""
    parts: list[str] = []
    number = 1
    held = 0
    for block in blocks:
        *whole, rest = block.split("\n")
        for end in whole:
            yield "".join([*parts, end, "\n"]).removeprefix("\ufeff")
            parts = []
            number += 1
            held = 0
        parts.append(rest)
        if (held := held + len(rest)) > json_files.RECORD_LIMIT:
            raise json_files.too_long(file, f"line {number}")
    yield "".join(parts)


def _broken(file: Path, place: str, cause: str) -> InputError:
    if "field limit" in cause:
        return json_files.too_long(file, place)
    what = "is never closed" if "end of data" in cause else "is closed before the cell ends"
    return InputError(f"{file}, {place}: a quote in this row {what}. Mend the row. {_QUOTING}")
