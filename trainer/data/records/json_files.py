"""Reads the records of JSON and JSONL files, one at a time.

`json` parses every value, and this file only finds where each starts. ijson would not do: it gives
no line numbers, refuses NaN, and turns half of a character into "?" without a word.
"""

import gc
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.records.fields import MESSAGE_LIMIT
from trainer.errors import InputError

RECORD_LIMIT = 1 << 26  # characters
_WRAPPER_SIZE = 1 << 22  # a longer {"data": […]} is read record by record
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep their byte-order marks
_COLON = re.compile(r"[\s:]*")
_DECODER = json.JSONDecoder()


def too_long(file: Path, place: str) -> InputError:
    return InputError(
        f"{file}, {place}: the record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Split it, or give it as a plain text file, which has no limit."
    )


class _TooLong(Exception):
    """A value goes on past the size that was allowed for it."""


class _Scanner:
    """Reads JSON values from blocks of text, of which it holds only the value at hand."""

    def __init__(self, file: Path, blocks: Iterator[str]) -> None:
        self.file = file
        self._blocks = blocks
        self.text = ""
        self.at = 0
        self.line = 1
        self.passed = 0  # characters

    def read_on(self) -> bool:
        """Double the buffered text, so that a long record is parsed only a few times."""
        held = len(self.text) - self.at
        parts = [self.text[self.at :]]
        wanted = min(held, RECORD_LIMIT - held)
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        self.text = "".join(parts)
        self.at = 0
        return len(parts) > 1

    def advance(self, count: int = 1) -> None:
        self.line += self.text.count("\n", self.at, self.at + count)
        self.at += count
        self.passed += count

    def peek(self, skipped: re.Pattern[str] = _BETWEEN) -> str:
        """Return the next character that is not skipped, or "" at the end of the file."""
        while True:
            gap = skipped.match(self.text, self.at)
            assert gap
            self.advance(gap.end() - self.at)
            if self.at < len(self.text) or not self.read_on():
                return self.text[self.at : self.at + 1]

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _decoded(self.text, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text can help only an error on the last one.
                if self.text.find("\n", error.pos) < 0 and _ran_out(error):
                    if len(self.text) - self.at > limit:
                        raise _TooLong from None
                    if self.read_on():
                        continue
                raise _broken(self.file, self.line, self.text[self.at :], error.msg) from None
            except (RecursionError, ValueError) as error:
                raise _broken(self.file, self.line, self.text[self.at :], str(error)) from None
            if end - self.at > limit:
                raise _TooLong
            self.advance(end - self.at)
            return value

    def record(self) -> Any:
        try:
            return self.value(RECORD_LIMIT)
        except _TooLong:
            raise too_long(self.file, f"line {self.line}") from None

    def until(self, closing: str) -> Iterator[str]:
        """Stop before each entry of the current array or object, and yield its line."""
        self.advance()
        while (character := self.peek()) != closing:
            if not character:
                raise InputError(
                    f"{self.file}, line {self.line}: the file ends before its array does, so it "
                    "is cut off. Copy or write it again."
                )
            yield f"line {self.line}"
        self.advance()


def json_records(
    file: Path,
    blocks: Iterator[str],
    is_content: Callable[[str], bool] = lambda field: False,
    is_message: Callable[[Any], bool] = lambda value: False,
) -> Iterator[tuple[str, Any]]:
    """Yield each value of JSONL or of a top-level array, with its line.

    An array that starts with a message is one record. A long {"data": […]} with no field that
    `is_content` gives the records within it; for a short one, see `unwrapped`.
    """
    scanner = _Scanner(file, blocks)
    while character := scanner.peek():
        place = f"line {scanner.line}"
        if character == "[":
            yield from _array(scanner, is_message)
            continue
        try:
            record = scanner.value(min(_WRAPPER_SIZE, RECORD_LIMIT))
        except _TooLong:
            if character == "{":
                yield from _long_object(scanner, is_content)
                continue
            record = scanner.record()
        yield place, record


def _array(scanner: _Scanner, is_message: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    start = f"line {scanner.line}"
    passed = scanner.passed
    messages: list[Any] = []
    for n, place in enumerate(scanner.until("]")):
        value = scanner.record()
        if messages or (not n and is_message(value)):
            messages.append(value)
            if scanner.passed - passed > RECORD_LIMIT:
                raise too_long(scanner.file, start)
            if len(messages) > MESSAGE_LIMIT:
                break  # enough for the chat to be refused
        else:
            yield place, value
    if messages:
        yield start, messages


def _long_object(scanner: _Scanner, is_content: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Read field by field, so that the limit applies to each record within {"data": […]}."""
    start = f"line {scanner.line}"
    passed = scanner.passed
    is_wrapper = False
    record: dict[str, Any] = {}
    for place in scanner.until("}"):
        name = str(scanner.record())
        if is_wrapper and is_content(name):
            raise InputError(
                f"{scanner.file}, {place}: the field {name!r} follows a long list in 'data', so "
                "it is not clear which holds the records. Remove one of the two."
            )
        opens_list = scanner.peek(_COLON) == "["
        if name == "data" and opens_list and not any(map(is_content, [*record, name])):
            is_wrapper = True
            yield from ((inner, scanner.record()) for inner in scanner.until("]"))
            passed = scanner.passed
            continue
        # A number that is cut at the end of a block would be taken for a whole one.
        while len(scanner.text) - scanner.at < 64 and scanner.read_on():
            pass
        record[name] = scanner.record()
        if scanner.passed - passed > RECORD_LIMIT or len(record) > MESSAGE_LIMIT:
            raise too_long(scanner.file, start)
    if not is_wrapper:
        yield start, record


def unwrapped(record: Any, is_content: Callable[[str], bool]) -> list[Any]:
    """Return the records within {"data": [record, …]}, or else the record itself."""
    inner = record.get("data") if isinstance(record, dict) else None
    wraps = isinstance(inner, list) and inner and isinstance(inner[0], dict | list)
    return record["data"] if wraps and not any(map(is_content, record)) else [record]


def _decoded(text: str, at: int) -> tuple[Any, int]:
    """Collecting garbage while millions of small values are made would take most of the time."""
    if len(text) - at < _WRAPPER_SIZE or not gc.isenabled():
        return _DECODER.raw_decode(text, at)
    gc.disable()
    try:
        return _DECODER.raw_decode(text, at)
    finally:
        gc.enable()


def _ran_out(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16


def _broken(file: Path, line: int, text: str, cause: str) -> InputError:
    start = text[:60].partition("\n")[0]
    cause = cause.removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"{file}, line {line}: the record that starts {start!r} is not valid JSON ({cause}). "
        "Mend or remove it."
    )
