"""Reads any shard of a parameter out of a checkpoint, whichever mesh wrote it."""

import math
from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.manifest import Checkpoint
from trainer.models.parameters import ParamSpec, Shard


def tensor_key(name: str, value: str) -> str:
    return f"{name}:{value}"


def _rectangles(flat: Tensor, offset: int, width: int) -> Iterator[tuple[int, int, Tensor]]:
    """Split a range of a row-major matrix into up to three blocks, with their row and column."""
    while len(flat):
        row, column = divmod(offset, width)
        columns = min(width - column, len(flat))
        rows = len(flat) // width if columns == width else 1
        yield row, column, flat[: rows * columns].view(rows, columns)
        flat = flat[rows * columns :]
        offset = offset + rows * columns


def read_shard(stored: Checkpoint, param: ParamSpec, shard: Shard, value: str = "weight") -> Tensor:
    return read_values(stored, param, shard, value, slice(None)).view(shard.shape(param.shape))


def read_values(
    stored: Checkpoint, param: ParamSpec, shard: Shard, value: str, run: slice
) -> Tensor:
    """Return a run of the flattened shard."""
    if stored.fetch:
        return stored.fetch(param, shard, value, run)
    return _from_files(stored, param, shard, value).reshape(-1)[run]


def _from_files(stored: Checkpoint, param: ParamSpec, shard: Shard, value: str) -> Tensor:
    """Files are mapped, so only the shard is read, however the parameter was divided."""
    pieces = stored.manifest.pieces[param.name]
    shape = param.shape or (1,)
    if not param.numel:
        return torch.empty(shard.shape(param.shape))
    dim = pieces[0].shard.dim
    if dim != shard.dim:
        return _from_files(stored, param, Shard(dim, 0, shape[dim]), value)[shard.index(shape)]
    # Seen as a matrix with one row per index before `dim`, a shard is a band of columns.
    inner = math.prod(shape[dim + 1 :])
    left = shard.start * inner
    right = shard.stop * inner
    result = torch.empty(math.prod(shape[:dim]), right - left, dtype=torch.float32)
    for piece in pieces:
        if piece.shard.stop <= shard.start or shard.stop <= piece.shard.start:
            continue
        width = (piece.shard.stop - piece.shard.start) * inner
        with safe_open(stored.folder / piece.file, "pt") as file:
            flat = file.get_tensor(tensor_key(param.name, value))
            for row, column, block in _rectangles(flat, piece.offset, width):
                first = piece.shard.start * inner + column
                start = max(first, left)
                stop = min(first + block.shape[1], right)
                if start < stop:
                    part = block[:, start - first : stop - first]
                    result[row : row + len(block), start - left : stop - left] = part
    return result.view(shard.shape(param.shape))
