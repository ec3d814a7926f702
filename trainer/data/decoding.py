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


def read_text(file: Path) -> str:
    with file.open("rb") as raw:
        return "".join(text_blocks(file, raw, []))


def text_blocks(file: Path, raw: BinaryIO, notes: list[str]) -> Iterator[str]:
    """Yield the text in blocks of bounded size, with every line end as \\n."""
    blocks = _decompressed(file, raw)
    head = b""
    while len(head) < BLOCK and (block := next(blocks, b"")):
        head += block
    encoding: str = json.detect_encoding(head)  # It reads the byte-order mark of any text.
    if encoding not in ("utf-8-sig", "utf-16", "utf-32"):
        if len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head)) > max(2, len(head) // 25):
            raise InputError(
                f"{file} is not text. Give UTF-8 text, JSON, JSONL or CSV (also as .gz or .zst), "
                "Parquet, or a token file (.bin, .npy)."
            )
        encoding = "cp1252" if _is_windows_1252(head) else "utf-8"
    if encoding == "cp1252":
        notes.append(f"{file.name} is not UTF-8 and was read as Windows-1252 (Latin-1).")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, block = 1, head
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{file}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
                f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
            ) from None
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def _is_windows_1252(head: bytes) -> bool:
    """Western text holds no UTF-8 beyond ASCII, and no long runs of accents as other scripts do.

    Statistical detectors take some Western text for noise, such as pages with ruled headings.
    """
    whole = head if len(head) < BLOCK else head[:-3]  # The block's end may cut a character.
    has_only_strays = not whole.isascii() and head.decode(errors="ignore").isascii()
    return has_only_strays and not re.search(rb"[\x80-\xff]{4}", head)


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
        stream, failures = zstd.ZstdFile(raw, options=long_window), (EOFError, zstd.ZstdError)
    try:
        yield from iter(partial(stream.read, BLOCK), b"")
    except failures as error:
        raise InputError(
            f"{file} is cut off or damaged ({error}). Copy or compress it again."
        ) from None
