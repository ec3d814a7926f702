"""Mixes the sequences of all sources into the endless stream that training reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class _Chosen:
    """Some sequences of a source."""

    rows: Rows
    numbers: list[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, index: int) -> Row:
        return self.rows.row(self.numbers[index])

    def examples(self, index: int) -> list[Example]:
        return self.rows.examples(self.numbers[index])

    @property
    def longest_document(self) -> int:
        return self.rows.longest_document

    def sizes(self, shared: bool) -> NDArray[np.int64] | None:
        sizes = self.rows.sizes(shared)
        return None if sizes is None else sizes[self.numbers]


@dataclass(frozen=True)
class _Joined:
    """The chosen sequences of one source after another."""

    parts: list[_Chosen]
    width: int

    @cached_property
    def _places(self) -> list[tuple[_Chosen, int]]:
        return [(part, index) for part in self.parts for index in range(len(part))]

    def __len__(self) -> int:
        return len(self._places)

    def row(self, index: int) -> Row:
        part, index = self._places[index]
        return part.row(index)

    def examples(self, index: int) -> list[Example]:
        part, index = self._places[index]
        return part.examples(index)

    @property
    def longest_document(self) -> int:
        return max(part.longest_document for part in self.parts)

    def sizes(self, shared: bool) -> NDArray[np.int64]:
        found = ((part.sizes(shared), len(part)) for part in self.parts)
        return np.concatenate([np.full(n, self.width) if s is None else s for s, n in found])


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

    @property
    def epoch_length(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def longest_document(self) -> int:
        return max(part.rows.longest_document for part in self.parts)

    @property
    def largest_sequence(self) -> int:
        return self.most_tokens(1)

    def sample(self, count: int) -> "Stream":
        shares = quotas([(len(part.rows), part.weight) for part in self.parts], count)
        chosen = [
            _Chosen(part.rows, spread(len(part.rows), share, part.files))
            for part, share in zip(self.parts, shares, strict=True)
        ]
        joined = _Joined(chosen, self.seq_len + 1)
        return replace(self, parts=[MixedSource(joined, Fraction(1))], seed=None)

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
        return [rows.examples(index) for rows, index in self._places(first, count)]

    def _places(self, first: int, count: int) -> Iterator[tuple[Rows, int]]:
        for source, draw in _draws(self._weights, 0, first, count):
            rows = self.parts[source].rows
            epoch, index = divmod(draw, len(rows))
            if self.seed is not None:
                index = shuffled(index, len(rows), order_key(self.seed, source, epoch))
            yield rows, index

    @property
    def _weights(self) -> list[Fraction]:
        return [part.weight for part in self.parts]

    def most_tokens(self, count: int, shared: bool = True) -> int:
        weights = self._weights
        candidates = []
        for part in self.parts:
            # Each halving in `_draws` may round a source's share up by one.
            share = math.ceil(count * part.weight / sum(weights))
            draws = min(count, share + (len(weights) - 1).bit_length())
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
            before = _drawn(self._weights, first)
            after = _drawn(self._weights, first + count)
            for excess, low, high in zip(self._excess, before, after, strict=True):
                tokens += excess.before(high) - excess.before(low) if excess else 0
        return tokens

    @cached_property
    def _excess(self) -> list["_Excess | None"]:
        found = []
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


def _first_half(weights: list[Fraction], positions: Sequence[int]) -> list[int]:
    """Return how many of the first n positions go to the first half of the sources, for each n."""
    own, whole = (sum(weights[: len(weights) // 2]) / sum(weights)).as_integer_ratio()
    return [(2 * n * own + whole) // (2 * whole) for n in positions]


def _draws(weights: list[Fraction], source: int, first: int, count: int) -> list[tuple[int, int]]:
    """Return for each position its source, and how often that source has been drawn before.

    The sources are halved again and again, and of any first n positions a half gets its share of
    n, rounded. So no position depends on a count kept from earlier ones.
    """
    if len(weights) == 1 or not count:
        return [(source, draw) for draw in range(first, first + count)]
    middle = len(weights) // 2
    taken = _first_half(weights, range(first, first + count + 1))
    here = taken[-1] - taken[0]
    left = iter(_draws(weights[:middle], source, taken[0], here))
    right = iter(_draws(weights[middle:], source + middle, first - taken[0], count - here))
    return [next(left if taken[n + 1] > taken[n] else right) for n in range(count)]


def _drawn(weights: list[Fraction], positions: int) -> list[int]:
    """Return how often each source is drawn in the first so many positions."""
    if len(weights) == 1:
        return [positions]
    middle = len(weights) // 2
    (taken,) = _first_half(weights, [positions])
    return _drawn(weights[:middle], taken) + _drawn(weights[middle:], positions - taken)
