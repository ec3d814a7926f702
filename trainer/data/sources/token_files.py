"""Token files as other tools write them: Megatron, llm.c, nanoGPT, datatrove, OLMo and .npy."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.store.arrays import StoredArray
from trainer.data.windows import TokenFile, damaged_index
from trainer.errors import InputError

SCAN_TOKENS = 1 << 25  # of a source, at each start
_SCAN_MASK = 1 << 22  # of each file
_BLOCK = 1 << 14

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_MOST_IDS = 1 << 20  # No vocabulary is larger.
# How files start that share an ending with token files.
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, as torch.save writes",
    rb"LITPKDS": "a packed chunk of LitGPT",
    rb"[\t\n\r -~]{64,}\Z": "text, such as a pointer of Git LFS",
}


class _WithEnds(TokenFile):
    """Its index lists where documents end, so the first one's start is not in it."""

    def starts(self, low: int, high: int) -> list[int]:
        later = super().starts(low, high)
        return [0, *later] if low == 0 < high else later


def open_shard(file: Path) -> TokenFile:
    if file.suffix.lower() in (".gz", ".zst"):
        raise InputError(f"{file} is compressed, but token files are read in place. Unpack it.")
    with file.open("rb") as stream:
        head = stream.read(4096)
    ending = file.suffix.lower()
    if b"NUMPY" in head[:8] or (ending == ".npy" and b"'descr'" in head):
        shard = TokenFile(_npy(file))
    elif ending == ".ds":
        shard = _datatrove(file, head)
    elif ending == ".npy":  # OLMo and Dolma give this ending to bare tokens
        shard = TokenFile(_of_any_width(file, head))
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
            for first, values in _blocks(array, share):
                digest.update(values.tobytes())
                if array is shard.tokens:
                    shard.check(first, values, vocab)
    return digest.hexdigest()


def _blocks(array: StoredArray, share: float) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield that share of the blocks with their places, always with the first and the last."""
    blocks = math.ceil(array.length / _BLOCK)
    taken = min(blocks, max(2, int(blocks * share)))
    for n in range(taken):
        first = n * (blocks - 1) // max(1, taken - 1) * _BLOCK
        yield first, array.read(first, first + _BLOCK)


def length_of_documents(shards: Sequence[TokenFile], count: int, eos_id: int | None) -> int:
    """Return the number of tokens in the first `count` documents, or in all if there are fewer."""
    passed = 0
    for shard in shards:
        length = shard.tokens.length
        for first in range(0, length, _BLOCK):
            end = min(first + _BLOCK, length)
            ends = {start for start in shard.starts(first + 1, end + 1) if start < length}
            if shard.documents and end == length:
                ends.add(length)
            if eos_id is not None:
                closers = np.flatnonzero(shard.tokens.read(first, end) == eos_id)
                ends.update((closers + first + 1).tolist())
            if len(ends) >= count:
                return passed + sorted(ends)[count - 1]
            count -= len(ends)
        passed += length
    return passed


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


def _datatrove(file: Path, head: bytes) -> TokenFile:
    index = file.with_name(f"{file.name}.index")
    _refuse_mask(file.with_name(f"{file.name}.loss"))
    if not index.exists():
        return TokenFile(_of_any_width(file, head))
    ends = _whole(index, "<u8")
    _check_size(ends)
    count = ends[ends.length - 1] if ends.length else 0
    size = file.stat().st_size
    if size not in (2 * count, 4 * count):
        raise InputError(
            f"{file} has {size:,} bytes, which are not the {count:,} tokens that {index} lists. "
            "One of them is cut off. Copy or write both again."
        )
    return _WithEnds(_whole(file, "<u2" if size == 2 * count else "<u4"), ends)


def _refuse_mask(file: Path) -> None:
    if not file.exists():
        return
    mask = _whole(file, "?")
    if not all(values.all() for _, values in _blocks(mask, _SCAN_MASK / max(1, mask.length))):
        raise InputError(
            f"{file} takes tokens out of the loss, but every token of a token file is trained on. "
            "To keep the mask, write records with input_ids and loss_mask. To train on all "
            "tokens, move that file away."
        )


def _of_any_width(file: Path, head: bytes) -> StoredArray:
    """Read bare tokens of 16, 32 or 64 bits. Taken for wider than they are, they give ids
    beyond any vocabulary, so the widest reading that gives none is the right one."""
    _refuse_other_format(file, head)
    narrow = _whole(file, "<u2")
    _check_size(narrow)
    wide = _whole(file, "<u4")
    pairs = StoredArray(file, wide.dtype, file.stat().st_size // 4)
    ids = np.concatenate([np.zeros(0, "<u4"), *(values for _, values in _blocks(pairs, 0))])
    if not len(ids) or ids.max() >= _MOST_IDS:
        return narrow
    if ids.max() >> 16 and (ids & 0xFFFF).max() < _MOST_IDS >> 16:  # a vocabulary of a few letters
        return narrow
    if len(ids) >= 32 and ids.any() and not ids[1::2].any():
        return _whole(file, "<u8")
    return wide


def _whole(file: Path, dtype: str) -> StoredArray:
    """A value that is cut in two counts, so that the check of the size finds it."""
    kind = np.dtype(dtype)
    return StoredArray(file, kind, math.ceil(file.stat().st_size / kind.itemsize))


def _refuse_other_format(file: Path, head: bytes) -> None:
    found = (name for start, name in _OTHER_FORMATS.items() if re.match(start, head))
    name = next(found, None)
    if file.match("chunk-*.bin") and file.with_name("index.json").exists():
        name = "a chunk of litdata"
    if name:
        raise InputError(
            f"{file} is {name}, and not bare tokens. Leave it out, or load its tokens and write "
            "them with numpy.save."
        )


def _bare(file: Path, head: bytes) -> StoredArray:
    _refuse_other_format(file, head)
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
    if len(halves) >= 64 and halves[1::2].max() < 4 < halves[::2].max():
        raise InputError(
            f"{file} seems to hold tokens wider than 16 bits, but a .bin with no header or index "
            "is read as uint16. Put its .idx beside it, or save the tokens as .npy."
        )
    return _whole(file, "<u2")
