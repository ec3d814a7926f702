"""Writing safetensors files one tensor at a time, and reading any shard out of a checkpoint."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.manifest import Stored
from trainer.hub.weights import DTYPES
from trainer.models.parameters import ParamSpec, Shard


class Entry(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def write_tensors(path: Path, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Returns the file's size and checksum.

    The library's own writer wants every tensor in host memory at once, and refuses views of one
    buffer, which is what optimizer state is.
    """
    # The widest first, so that every tensor is aligned when the file is mapped.
    names = sorted(entries, key=lambda name: -DTYPES[entries[name].dtype].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        entry = entries[name]
        start, end = end, end + entry.size
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(opening)
    with open(path, "wb") as file:
        file.write(opening)
        for entry in map(entries.__getitem__, names):
            tensor = entry.make().detach().to("cpu", DTYPES[entry.dtype]).contiguous()
            assert tensor.shape == entry.shape
            data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(opening) + end, "sha256": digest.hexdigest()}


def tensor_key(name: str, value: str) -> str:
    return f"{name}:{value}"


def _rectangles(flat: Tensor, offset: int, width: int) -> Iterator[tuple[int, int, Tensor]]:
    """A run of a row-major matrix as at most three blocks, each with its first row and column."""
    while len(flat):
        row, column = divmod(offset, width)
        columns = min(width - column, len(flat))
        rows = len(flat) // width if columns == width else 1
        yield row, column, flat[: rows * columns].view(rows, columns)
        flat, offset = flat[rows * columns :], offset + rows * columns


def read_shard(stored: Stored, param: ParamSpec, shard: Shard, value: str = "weight") -> Tensor:
    """Files are mapped, so only the shard is read, however the parameter was divided."""
    pieces, shape = stored.manifest.pieces[param.name], param.shape or (1,)
    if not param.numel:
        return torch.empty(shard.shape(param.shape))
    dim = pieces[0].shard.dim
    if dim != shard.dim:
        return read_shard(stored, param, Shard(dim, 0, shape[dim]), value)[shard.index(shape)]
    # Seen as a matrix with one row per index before `dim`, a shard is a band of columns.
    inner = math.prod(shape[dim + 1 :])
    left, right = shard.start * inner, shard.stop * inner
    result = torch.empty(math.prod(shape[:dim]), right - left, dtype=torch.float32)
    for piece in pieces:
        if piece.shard.stop <= shard.start or shard.stop <= piece.shard.start:
            continue
        width = (piece.shard.stop - piece.shard.start) * inner
        with safe_open(stored.folder / piece.file, "pt") as file:
            flat = file.get_tensor(tensor_key(param.name, value))
            for row, column, block in _rectangles(flat, piece.offset, width):
                first = piece.shard.start * inner + column
                start, stop = max(first, left), min(first + block.shape[1], right)
                if start < stop:
                    part = block[:, start - first : stop - first]
                    result[row : row + len(block), start - left : stop - left] = part
    return result.view(shard.shape(param.shape))
