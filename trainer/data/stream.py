"""Mixes the sequences of all sources into the endless stream that training reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.data import mixing
from trainer.data.documents import Example
from trainer.data.order import order_key, permutation, shuffled
from trainer.data.sampling import quotas, spread
from trainer.data.sequences import IGNORED, Sequences


class Row(NamedTuple):
    """The documents of one sequence, end to end and without padding."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # whether predicting this token counts
    starts: NDArray[np.bool_]  # whether a document starts here


class Rows(Protocol):
    """The sequences of one source."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row: ...

    def examples(self, index: int) -> list[Example]: ...

    @property
    def longest_document(self) -> int: ...

    def sizes(self, shared: bool) -> NDArray[np.int64] | None:
        """Return each sequence's tokens: the distinct ones of each example, or those of all
        documents. Return None where each is a row of `seq_len` + 1 tokens."""


@dataclass(frozen=True)
class MixedSource:
    """One source of a mixture."""

    rows: Rows
    weight: Fraction
    files: Sequence[range] = ()  # the rows of each, where that is known


class _Chosen:
    """Some sequences of each of several sources, one source after another."""

    def __init__(self, chosen: list[tuple[Rows, list[int]]], width: int) -> None:
        self._chosen = chosen
        self._width = width
        self._members = [(rows, number) for rows, numbers in chosen for number in numbers]

    def __len__(self) -> int:
        return len(self._members)

    def row(self, index: int) -> Row:
        rows, number = self._members[index]
        return rows.row(number)

    def examples(self, index: int) -> list[Example]:
        rows, number = self._members[index]
        return rows.examples(number)

    @property
    def longest_document(self) -> int:
        return max(rows.longest_document for rows, _ in self._chosen)

    def sizes(self, shared: bool) -> NDArray[np.int64]:
        found = []
        for rows, numbers in self._chosen:
            sizes = rows.sizes(shared)
            found.append(np.full(len(numbers), self._width) if sizes is None else sizes[numbers])
        return np.concatenate(found)


@dataclass(frozen=True)
class Stream:
    parts: Sequence[MixedSource]
    seq_len: int
    document_mask: bool
    seed: int | None  # None keeps the order of the files
    fingerprint: dict[str, str]
    provenance: dict[str, str] = field(default_factory=dict)
    summary: Sequence[str] = ()
    has_chats: bool = False
    has_examples: bool = False
    annotate: Callable[[Example], Example] | None = None

    @property
    def epoch_length(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def longest_document(self) -> int:
        return max(part.rows.longest_document for part in self.parts)

    def sample(self, count: int) -> "Stream":
        shares = quotas([(len(part.rows), part.weight) for part in self.parts], count)
        chosen = [
            (part.rows, spread(len(part.rows), share, part.files))
            for part, share in zip(self.parts, shares, strict=True)
        ]
        return self._only(chosen)

    def distinct(self, first: int, count: int) -> "Stream":
        before = mixing.drawn(self._weights, first)
        after = mixing.drawn(self._weights, first + count)
        chosen = []
        for source, part in enumerate(self.parts):
            draws = range(before[source], after[source])
            indices = range(len(part.rows))
            if len(draws) < 2 * len(indices):  # or they hold a whole epoch
                chosen.append((part.rows, sorted({self._index(source, draw) for draw in draws})))
            else:
                chosen.append((part.rows, list(indices)))
        return self._only(chosen)

    def _only(self, chosen: list[tuple[Rows, list[int]]]) -> "Stream":
        rows = _Chosen(chosen, self.seq_len + 1)
        return replace(self, parts=[MixedSource(rows, Fraction(1))], seed=None)

    def annotated(self, annotate: Callable[[Example], Example]) -> "Stream":
        return replace(self, annotate=annotate)

    def read(self, first: int, count: int) -> Sequences:
        found = [rows.row(index) for rows, index in self._places(first, count)]
        width = max([self.seq_len + 1, *(len(row.tokens) for row in found)])
        tokens = np.zeros((count, width), np.int64)
        trained = np.zeros((count, width), bool)
        starts = np.zeros((count, width), bool)
        for n, row in enumerate(found):
            for padded, values in zip((tokens, trained, starts), row, strict=True):
                padded[n, : len(values)] = values

        positions = np.tile(np.arange(width - 1, dtype=np.int64), (count, 1))
        if self.document_mask:
            trained &= ~starts
            positions -= np.maximum.accumulate(positions * starts[:, :-1], axis=1)
        labels = np.where(trained[:, 1:], tokens[:, 1:], IGNORED)
        return Sequences(tokens[:, :-1].copy(), labels, positions)

    def read_examples(self, first: int, count: int) -> list[list[Example]]:
        found = [rows.examples(index) for rows, index in self._places(first, count)]
        return [list(map(self.annotate, each)) for each in found] if self.annotate else found

    def _places(self, first: int, count: int) -> Iterator[tuple[Rows, int]]:
        for source, draw in mixing.draws(self._weights, 0, first, count):
            yield self.parts[source].rows, self._index(source, draw)

    def _index(self, source: int, draw: int) -> int:
        length = len(self.parts[source].rows)
        epoch, index = divmod(draw, length)
        if self.seed is None:
            return index
        return shuffled(index, length, order_key(self.seed, source, epoch))

    @property
    def _weights(self) -> list[Fraction]:
        return [part.weight for part in self.parts]

    def most_tokens(self, count: int, shared: bool = True) -> int:
        candidates = []
        for source, part in enumerate(self.parts):
            draws = mixing.most_draws(self._weights, source, count)
            sizes = part.rows.sizes(shared)
            if sizes is None:
                candidates.append(np.full(draws, self.seq_len + 1))
                continue
            # A step that spans several epochs may hold a sequence once in each.
            epochs = math.ceil((draws - 1) / len(sizes)) + 1
            largest = np.partition(sizes, max(0, len(sizes) - draws))[-draws:]
            candidates.append(np.repeat(np.sort(largest), epochs)[-draws:])
        return int(np.sort(np.concatenate(candidates))[-count:].sum())

    def counted_tokens(self, first: int, count: int) -> int:
        tokens = count * self.seq_len
        if any(self._excess):
            before = mixing.drawn(self._weights, first)
            after = mixing.drawn(self._weights, first + count)
            for excess, low, high in zip(self._excess, before, after, strict=True):
                tokens += excess.before(high) - excess.before(low) if excess else 0
        return tokens

    @cached_property
    def _excess(self) -> list["_Excess | None"]:
        found: list[_Excess | None] = []
        for source, part in enumerate(self.parts):
            sizes = part.rows.sizes(shared=True)
            # A full sequence has one token more than `seq_len`, its last label.
            if sizes is None or sizes.max() <= self.seq_len + 1:
                found.append(None)
            else:
                excess = np.where(sizes > self.seq_len + 1, sizes - self.seq_len, 0)
                found.append(_Excess(excess, self.seed, source))
        return found


class _Excess:
    """Adds up what a source's long sequences hold beyond `seq_len`, in the order of reading."""

    def __init__(self, excess: NDArray[np.int64], seed: int | None, source: int) -> None:
        self._excess = excess
        self._of_an_epoch = int(excess.sum())
        self._seed = seed
        self._source = source
        self._epoch = -1
        self._sums = excess[:0]

    def before(self, draw: int) -> int:
        epoch, index = divmod(draw, len(self._excess))
        if index and epoch != self._epoch:
            excess = self._excess
            if self._seed is not None:
                key = order_key(self._seed, self._source, epoch)
                excess = excess[permutation(len(excess), key)]
            self._sums = np.cumsum(excess)
            self._epoch = epoch
        return epoch * self._of_an_epoch + (int(self._sums[index - 1]) if index else 0)
