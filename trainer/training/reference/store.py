"""The stored results of one reference or teacher, found by the contents of their examples.

So it does not matter in which file, run or order an example comes. The results lie in *segments*,
which are entries of the cache: they appear whole, never change, and have checksums.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.data.documents import Counts, Example
from trainer.data.store import cache
from trainer.losses.distill import TopK
from trainer.losses.loss import REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS

# Flat arrays: the examples' `keys`, the `edges` between their rows, and each column's values.
Segment = dict[str, np.ndarray]

_NAME_DIGITS = 32
_INDEX_BYTES = 16  # of an example: its key and its edge


def example_key(example: Example) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in (example.numbers, example.lengths, example.shared, example.spans):
        digest.update(np.append(part, -1).astype("<i8").data)
    digest.update(np.ascontiguousarray(example.tails, "<i4").data)
    return int.from_bytes(digest.digest(), signed=True)


def rows_of(example: Example, top: TopK | None) -> int:
    """A teacher's results have a row for each trained token, and others one for each document."""
    return int(example.trained_counts.sum()) if top else len(example.trained_counts)


def stored_bytes(examples: float, rows: float, top: TopK | None) -> int:
    return round(_INDEX_BYTES * examples + (8 * top.k if top else 4) * rows)


class Store:
    """The segments under one key, in this host's cache."""

    def __init__(self, key: str, top: TopK | None) -> None:
        self._prefix = f"references/{key}"
        self.folder = cache.folder_of(self._prefix)
        self.top = top

    def names(self) -> list[str]:
        found = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(name for name in found if re.fullmatch("[0-9a-f]" * _NAME_DIGITS, name))

    def open(self, name: str) -> cache.CacheEntry | None:
        """Return None for a segment that is gone or damaged."""
        return cache.existing(f"{self._prefix}/{name}")

    def write(self, segment: Segment) -> cache.CacheEntry:
        """Its name follows from its contents, so a copy has the same one on every host."""
        digest = hashlib.sha256()
        for values in segment.values():
            digest.update(values.data)

        def build(writer: cache.Writer) -> dict[str, Any]:
            for name, values in segment.items():
                writer.append(name, values, values.dtype.str)
            return {}

        return cache.cached(f"{self._prefix}/{digest.hexdigest()[:_NAME_DIGITS]}", build)


def whole_array(entry: cache.CacheEntry, name: str) -> np.ndarray:
    return entry.arrays[name].read(0, entry.arrays[name].length)


class Index:
    """Finds examples in some segments. One that several hold is read from the first."""

    def __init__(self, entries: Sequence[cache.CacheEntry], top: TopK | None) -> None:
        self._entries = entries
        self._top = top
        keys = [whole_array(entry, "keys") for entry in entries]
        self._starts = np.cumsum([0, *map(len, keys)])
        joined = np.concatenate([np.zeros(0, np.int64), *keys])
        self._keys, self._places = np.unique(joined, return_index=True)

    def holds(self, keys: Counts) -> np.ndarray:
        return np.isin(keys, self._keys)

    def attach(self, example: Example) -> Example:
        """Give an example its columns. They are read only by the ranks that ask for them."""
        if self._top:
            lazy = _Columns(self, example, (TEACHER_IDS, TEACHER_LOGPROBS))
            return replace(example, token_columns=lazy)
        return replace(example, columns=_Columns(self, example, (REFERENCE,)))

    def read(self, example: Example, names: Sequence[str]) -> dict[str, np.ndarray]:
        key = example_key(example)
        at = int(self._keys.searchsorted(key))
        if at == len(self._keys) or self._keys[at] != key:
            raise RuntimeError("An example was read that the forward-only pass has not seen.")
        segment = int(self._starts.searchsorted(self._places[at], "right")) - 1
        number = int(self._places[at] - self._starts[segment])
        arrays = self._entries[segment].arrays
        first, end = arrays["edges"].read(number, number + 2).tolist()
        if not self._top:
            return {name: arrays[name].read(first, end) for name in names}
        k = self._top.k
        return {name: arrays[name].read(k * first, k * end).reshape(-1, k) for name in names}


class _Columns(Mapping[str, np.ndarray]):
    def __init__(self, index: Index, example: Example, names: Sequence[str]) -> None:
        self._index = index
        self._example = example
        self._names = names
        self._values: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._names and not self._values:
            self._values = self._index.read(self._example, self._names)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
