"""Token files as other tools write them: Megatron, llm.c, nanoGPT and .npy."""

import hashlib
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from trainer.data.arrays import StoredArray
from trainer.data.windows import TokenFile, damaged_index
from trainer.errors import InputError

SCAN_TOKENS = 1 << 25  # of a source, at each start
_BLOCK = 1 << 14

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def open_shard(file: Path) -> TokenFile:
    if file.suffix.lower() in (".gz", ".zst"):
        raise InputError(f"{file} is compressed, but token files are read in place. Unpack it.")
    with file.open("rb") as stream:
        head = stream.read(4096)
    if head.startswith(np.lib.format.MAGIC_PREFIX) or file.suffix.lower() == ".npy":
        shard = TokenFile(_npy(file))
    elif file.with_suffix(".idx").exists():
        shard = _megatron(file, file.with_suffix(".idx"))
    else:
        shard = TokenFile(_llmc(file, head) or _bare(file, head))
    _check_size(shard.tokens)
    return shard


def scan(shards: Sequence[TokenFile], vocab: int | None) -> str:
    """Check the tokens and digest them: all of a small source, evenly spread blocks of a large."""
    share = SCAN_TOKENS / max(1, sum(shard.tokens.length for shard in shards))
    digest = hashlib.sha256()
    for shard in shards:
        for array in filter(None, (shard.tokens, shard.documents, shard.offsets)):
            digest.update(f"{array.dtype.str} {array.length}".encode())
            blocks = math.ceil(array.length / _BLOCK)
            taken = min(blocks, max(2, int(blocks * share)))
            for n in range(taken):
                first = n * (blocks - 1) // max(1, taken - 1) * _BLOCK
                values = array.read(first, first + _BLOCK)
                digest.update(values.tobytes())
                if array is shard.tokens:
                    shard.check(first, values, vocab)
    return digest.hexdigest()


def _check_size(array: StoredArray) -> None:
    size = array.path.stat().st_size
    if size < array.end:
        raise InputError(
            f"{array.path} is cut off: it has {size:,} bytes of the {array.end:,} that it should "
            "have. Copy or write it again."
        )


def _npy(file: Path) -> StoredArray:
    try:
        array = np.lib.format.open_memmap(file, "r")
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError, OverflowError) as error:
        raise InputError(
            f"{file} is cut off or is not a .npy array of numbers ({error}). "
            "Copy or write it again."
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(
            f"{file} holds {array.dtype} values of shape {array.shape}, but tokens are integers "
            "in row-major order. Save array.astype('int32').ravel() instead."
        )
    return StoredArray(file, array.dtype, array.size, array.offset)


def _megatron(file: Path, index: Path) -> TokenFile:
    _check_size(StoredArray(index, np.dtype("u1"), _MEGATRON_HEADER.size))
    with index.open("rb") as stream:
        header = _MEGATRON_HEADER.unpack(stream.read(_MEGATRON_HEADER.size))
    magic, version, code, sentences, document_count = header
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise InputError(
            f"{index} is not a version 1 Megatron index (MMIDIDX) of integer tokens. "
            "Write it again with Megatron's tools/preprocess_data.py."
        )
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = StoredArray(index, np.dtype("<i4"), sentences, _MEGATRON_HEADER.size)
    offsets = StoredArray(index, np.dtype("<i8"), sentences, lengths.end)
    documents = StoredArray(index, np.dtype("<i8"), document_count, offsets.end)
    _check_size(documents)
    count = offsets[sentences - 1] // dtype.itemsize + lengths[sentences - 1] if sentences else 0
    if count < 0:
        raise damaged_index(index)
    tokens = StoredArray(file, dtype, count)
    if file.stat().st_size > tokens.end:
        raise InputError(
            f"{file} is longer than the {count:,} tokens that {index} lists, so the two do not "
            "belong together. Copy or write both again."
        )
    return TokenFile(tokens, documents, offsets)


def _llmc(file: Path, head: bytes) -> StoredArray | None:
    magic, version, count = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    if all(magic != known for known, _ in _LLMC_TYPES):
        return None
    if (magic, version) not in _LLMC_TYPES:
        raise InputError(
            f"{file} is an llm.c file of the unknown version {version}. Save its tokens as .npy."
        )
    return StoredArray(file, np.dtype(_LLMC_TYPES[magic, version]), count, _LLMC_HEADER_BYTES)


def _bare(file: Path, head: bytes) -> StoredArray:
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
    if len(halves) >= 64 and halves[1::2].max() < 4 < halves[::2].max():
        raise InputError(
            f"{file} seems to hold tokens wider than 16 bits, but a .bin with no header or index "
            "is read as uint16. Put its .idx beside it, or save the tokens as .npy."
        )
    return StoredArray(file, np.dtype("<u2"), math.ceil(file.stat().st_size / 2))
