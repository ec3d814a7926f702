"""Mixes the rows of all sources into the endless stream that training reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.data.order import order_key, shuffled
from trainer.data.sampling import quotas, spread
from trainer.data.sequences import IGNORED, Sequences


class Row(NamedTuple):
    """The seq_len + 1 tokens behind one sequence. All zeros is padding."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # whether predicting this token counts
    starts: NDArray[np.bool_]  # whether a document starts here


class Rows(Protocol):
    def __len__(self) -> int: ...

    def fill(self, index: int, row: Row) -> None: ...


@dataclass(frozen=True)
class MixedSource:
    """One source of a mixture."""

    rows: Rows
    weight: Fraction
    files: Sequence[range] = ()  # the rows of each, where that is known


@dataclass(frozen=True)
class _Chosen:
    members: list[tuple[Rows, int]]

    def __len__(self) -> int:
        return len(self.members)

    def fill(self, index: int, row: Row) -> None:
        rows, number = self.members[index]
        rows.fill(number, row)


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

    @property
    def epoch_length(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def sample(self, count: int) -> "Stream":
        shares = quotas([(len(part.rows), part.weight) for part in self.parts], count)
        chosen = [
            (part.rows, row)
            for part, share in zip(self.parts, shares, strict=True)
            for row in spread(len(part.rows), share, part.files)
        ]
        return replace(self, parts=[MixedSource(_Chosen(chosen), Fraction(1))], seed=None)

    def read(self, first: int, count: int) -> Sequences:
        shape = (count, self.seq_len + 1)
        tokens = np.zeros(shape, np.int64)
        trained = np.zeros(shape, bool)
        starts = np.zeros(shape, bool)
        draws = _draws([part.weight for part in self.parts], 0, first, count)
        for n, (source, draw) in enumerate(draws):
            rows = self.parts[source].rows
            epoch, index = divmod(draw, len(rows))
            if self.seed is not None:
                index = shuffled(index, len(rows), order_key(self.seed, source, epoch))
            rows.fill(index, Row(tokens[n], trained[n], starts[n]))

        positions = np.tile(np.arange(self.seq_len, dtype=np.int64), (count, 1))
        if self.document_mask:
            trained &= ~starts
            positions -= np.maximum.accumulate(positions * starts[:, :-1], axis=1)
        labels = np.where(trained[:, 1:], tokens[:, 1:], IGNORED)
        return Sequences(tokens[:, :-1].copy(), labels, positions)


def _draws(weights: list[Fraction], source: int, first: int, count: int) -> list[tuple[int, int]]:
    """Return for each position its source, and how often that source has been drawn before.

    The sources are halved again and again, and of any first n positions a half gets its share of
    n, rounded. So no position depends on a count kept from earlier ones.
    """
    if len(weights) == 1 or not count:
        return [(source, draw) for draw in range(first, first + count)]
    middle = len(weights) // 2
    own, whole = (sum(weights[:middle]) / sum(weights)).as_integer_ratio()
    taken = [(2 * n * own + whole) // (2 * whole) for n in range(first, first + count + 1)]
    here = taken[-1] - taken[0]
    left = iter(_draws(weights[:middle], source, taken[0], here))
    right = iter(_draws(weights[middle:], source + middle, first - taken[0], count - here))
    return [next(left if taken[n + 1] > taken[n] else right) for n in range(count)]
