"""Cuts one long run of tokens into consecutive rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.documents import Document, Example
from trainer.data.store.arrays import StoredArray
from trainer.data.stream import Row
from trainer.errors import InputError

_ENTRIES_AT_ONCE = 64


def damaged_index(index: Path) -> InputError:
    return InputError(
        f"{index} is damaged: its tables are not in order. Copy or write it again, with its tokens."
    )


@dataclass(frozen=True)
class TokenFile:
    """One file of tokens, and where its documents start if that is known."""

    tokens: StoredArray
    documents: StoredArray | None = None  # token numbers, or with `offsets` indices into that
    offsets: StoredArray | None = None  # Megatron's table of each sentence's first byte

    def starts(self, low: int, high: int) -> list[int]:
        if self.documents is None:
            return []
        documents = self.documents
        offsets = self.offsets

        def start(entry: int) -> int:
            if offsets is None:
                return entry
            if entry < 0 or entry > offsets.length:
                raise damaged_index(offsets.path)
            if entry == offsets.length:
                return self.tokens.length
            return offsets[entry] // self.tokens.dtype.itemsize

        first = bisect_left(range(documents.length), low, key=lambda n: start(documents[n]))
        starts: list[int] = []
        for at in range(first, documents.length, _ENTRIES_AT_ONCE):
            for entry in documents.read(at, at + _ENTRIES_AT_ONCE).tolist():
                if (token := start(entry)) >= high:
                    return starts
                if token < (starts[-1] if starts else low):
                    raise damaged_index(documents.path)
                starts.append(token)
        return starts

    def check(self, first: int, tokens: NDArray[Any], vocab: int | None) -> None:
        """Refuse an id beyond the vocabulary. `tokens` start at number `first` of this file."""
        if vocab is None or not len(tokens) or (tokens.min() >= 0 and int(tokens.max()) < vocab):
            return
        at = int(np.flatnonzero((tokens < 0) | (tokens >= vocab))[0])
        raise InputError(
            f"{self.tokens.path}, token number {first + at + 1:,}: the id {tokens[at]} is beyond "
            f"the model's vocabulary of {vocab}. Raise model.vocab, or use a model with the "
            "tokenizer that wrote this file."
        )


@dataclass(frozen=True)
class Windows:
    """Row i holds tokens i * seq_len to (i + 1) * seq_len inclusive, counted from `first`."""

    shards: Sequence[TokenFile]
    first: int
    end: int
    seq_len: int
    eos_id: int | None
    pad_last: bool  # or leave out the tokens after the last full row
    vocab: int | None = None  # checked as rows are read

    @cached_property
    def edges(self) -> list[int]:
        """The first token of each shard, and the end of the last."""
        return list(accumulate((shard.tokens.length for shard in self.shards), initial=0))

    def __len__(self) -> int:
        full, rest = divmod(self.end - self.first - 1, self.seq_len)
        return full + 1 if rest and (self.pad_last or not full) else full

    def _pieces(self, low: int, high: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Yield each shard that overlaps the range, the overlap within it, and its offset."""
        edges = self.edges
        for n in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            base = edges[n]
            yield self.shards[n], max(low, base) - base, min(high, edges[n + 1]) - base, base

    @property
    def longest_document(self) -> int:
        return self.seq_len + 1

    def sizes(self, shared: bool) -> None:
        return None

    def examples(self, index: int) -> list[Example]:
        """Each document in the row is an example. One of a single token has nothing to train."""
        row = self.row(index)
        edges = [0, *np.flatnonzero(row.starts).tolist(), len(row.tokens)]
        return [
            Example.of([Document(row.tokens[first:end], row.trained[first:end])])
            for first, end in pairwise(edges)
            if end - first > 1
        ]

    def row(self, index: int) -> Row:
        low = self.first + index * self.seq_len
        high = min(low + self.seq_len + 1, self.end)
        length = high - low
        row = Row(np.zeros(length, np.int64), np.ones(length, bool), np.zeros(length, bool))
        for shard, first, end, base in self._pieces(low, high):
            tokens = shard.tokens.read(first, end)
            shard.check(first, tokens, self.vocab)
            row.tokens[base + first - low : base + end - low] = tokens
            row.starts[[base + start - low for start in shard.starts(first, end)]] = True
        if self.eos_id is not None:
            row.starts[1:] |= row.tokens[:-1] == self.eos_id
        return row

    def split(self, fraction: float) -> tuple["Windows", "Windows"] | None:
        """Hold out the end, cut between documents if possible. Return None if it is too short."""
        held = max(2, round((self.end - self.first) * fraction))
        cut = self.end - held
        if cut - self.first < 2:
            return None
        reach = min(held // 2, (cut - self.first) // 2, held - 2, 1 << 20)
        near = []
        for shard, first, end, base in self._pieces(cut - reach, cut + reach + 1):
            near += [base + start for start in shard.starts(first, end)]
            if self.eos_id is not None:
                ends = np.flatnonzero(shard.tokens.read(first, end) == self.eos_id)
                near += (ends + base + first + 1).tolist()
        near = [start for start in near if self.first + 2 <= start <= self.end - 2]
        cut = min(near, key=lambda start: abs(start - cut), default=cut)
        return replace(self, end=cut), replace(self, first=cut)
