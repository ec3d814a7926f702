"""Turns a file's bytes into text, for the compressions and encodings that the manual lists."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from trainer.errors import InputError

BLOCK = 1 << 16
_NAME_THE_ENCODING = (
    "A file is UTF-8, or has a byte-order mark, or data.encoding names its encoding. Save it as "
    "UTF-8, or add that key: data.encoding=cp1252 for Windows in Western Europe and the Americas, "
    "cp1250 in Central Europe, cp1251 for Cyrillic, or utf-16-le."
)


def read_text(file: Path) -> str:
    with file.open("rb") as raw:
        return "".join(text_blocks(file, raw, None))


def is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def text_blocks(file: Path, raw: BinaryIO, unmarked: str | None) -> Iterator[str]:
    """Yield the text in blocks of bounded size, with every line end as \\n.

    `unmarked` is `data.encoding`, or None for a file that is not data and so is UTF-8.
    """
    blocks = _decompressed(file, raw)
    head = b""
    while len(head) < BLOCK and (block := next(blocks, b"")):
        head += block
    encoding: str = json.detect_encoding(head)  # It reads the byte-order mark of any text.
    advice = "Save the file as UTF-8."
    if encoding not in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = unmarked or "utf-8"
        advice = _NAME_THE_ENCODING if unmarked else advice
    if not is_encoding(encoding):
        raise InputError(
            f"data.encoding={encoding} is not the name of a text encoding. Give one that Python "
            "knows, such as utf-8, cp1252, cp1250, shift_jis or gb18030."
        )
    start = head.decode(encoding, errors="replace")
    if len(re.findall(r"[\x00-\x08\x0e-\x1a]", start)) > max(2, len(head) // 25):
        raise InputError(
            f"{file} is not text in {_shown(encoding)}. Give text, JSON, JSONL or CSV (also as .gz "
            f"or .zst), Parquet, or a token file (.bin, .npy). If it is text: {advice}"
        )
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    block = head
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{file}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
                f"{_shown(encoding)}. {advice}"
            ) from None
        except UnicodeError:
            raise InputError(
                f"{file} has no byte-order mark, which data.encoding={encoding} needs. "
                "Name the order of its bytes too, as in data.encoding=utf-16-le."
            ) from None
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def _shown(encoding: str) -> str:
    return encoding.removesuffix("-sig").upper()


def _decompressed(file: Path, raw: BinaryIO) -> Iterator[bytes]:
    stream: Any = raw
    failures: tuple[type[Exception], ...] = (EOFError, gzip.BadGzipFile, zlib.error)
    if file.suffix.lower() == ".gz":
        stream = gzip.GzipFile(fileobj=raw)
    elif file.suffix.lower() == ".zst":
        zstd = import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        long_window = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long` writes
        stream = zstd.ZstdFile(raw, options=long_window)
        failures = (EOFError, zstd.ZstdError)
    try:
        yield from iter(partial(stream.read, BLOCK), b"")
    except failures as error:
        raise InputError(
            f"{file} is cut off or damaged ({error}). Copy or compress it again."
        ) from None
