"""Writes safetensors files one tensor at a time."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


class LazyTensor(NamedTuple):
    """A tensor that is made only when it is needed."""

    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], Tensor]
    make_part: Callable[[slice], Tensor] | None = None  # where that is less work than all of it

    def part(self, rows: slice) -> Tensor:
        """A range along the first dimension."""
        return self.make_part(rows) if self.make_part else self.make()[rows]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def write_tensors(path: Path, entries: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """Write one file, and return its size and checksum."""
    return write_blocks(path, encoded(entries))


def write_blocks(path: Path, blocks: Iterable[memoryview]) -> dict[str, Any]:
    """Write a file durably, and return its size and checksum."""
    digest = hashlib.sha256()
    with open(path, "wb") as file, ThreadPoolExecutor(1, "checksum") as hasher:
        for block in blocks:
            hashed = hasher.submit(digest.update, block)
            file.write(block)
            hashed.result()
            del block  # or its tensor would live on while the next is made
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def encoded(entries: Mapping[str, LazyTensor]) -> Iterator[memoryview]:
    """Yield the bytes of a file: its header, and then each tensor.

    The library's own writer wants every tensor in host memory at once, and refuses views of one
    buffer, which is what optimizer state is.
    """
    # The widest type comes first, so that every tensor is aligned when the file is mapped.
    names = sorted(entries, key=lambda name: -DTYPES[entries[name].dtype].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        entry = entries[name]
        start = end
        end = end + entry.size
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(bytearray(len(text).to_bytes(8, "little") + text))
    for name in names:
        yield _bytes_of(entries[name])


def _bytes_of(entry: LazyTensor) -> memoryview:
    tensor = entry.make().detach().to("cpu", DTYPES[entry.dtype]).contiguous()
    assert tensor.shape == entry.shape
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
