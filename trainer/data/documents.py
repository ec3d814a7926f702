"""Documents, and the examples that keep them together in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Counts = NDArray[np.int64]
Columns = Mapping[str, np.ndarray]


class Document(NamedTuple):
    """Tokens that attend to each other. The last is only a label, and the first only an input."""

    tokens: NDArray[np.integer]
    trained: NDArray[np.bool_]  # whether predicting this token counts


def common_length(first: Tokens, second: Tokens) -> int:
    """Return how many tokens both start with."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax()) if length else 0
    return at if length and differs[at] else length


class _Branch(NamedTuple):
    shared: int
    origin: int  # where the document would start among the tails, if it were stored whole
    parent: int  # the document whose tail it branches off, or -1


@dataclass(frozen=True, eq=False)
class Example:
    """Documents as their prefix tree, so that a chat's size is linear in its turns.

    They are sorted by their tokens' bytes, and each stores only what follows the prefix that it
    shares with the one before. The first three arrays have a value for each document.
    """

    numbers: Counts  # its place among the documents as they were given
    lengths: Counts
    shared: Counts
    tails: Tokens  # end to end
    spans: Counts  # a row for each run of trained tokens: document, start and stop, by document
    # What a loss reads beside the tokens. Both follow the documents as they were given.
    columns: Columns = field(default_factory=dict)  # a value for each document, by its number
    token_columns: Columns = field(default_factory=dict)  # a row for each trained token

    @classmethod
    def of(cls, documents: Sequence[Document]) -> "Example":
        """A document with nothing to train is left out."""
        if len(documents) == 1 and len(own := _spans(0, documents[0].trained)):
            # Most chats are one document, which needs no sorting and no copy.
            tokens = np.asarray(documents[0].tokens, np.int32)
            zero = np.zeros(1, np.int64)
            return cls(zero, np.array([len(tokens)], np.int64), zero, tokens, own)
        kept = {
            number: np.asarray(document.tokens, np.int32)
            for number, document in enumerate(documents)
            if np.any(document.trained[1:])
        }
        numbers = sorted(kept, key=lambda number: kept[number].tobytes())
        previous = np.zeros(0, np.int32)
        shared = []
        tails = [previous]
        spans = [np.zeros((0, 3), np.int64)]
        for index, number in enumerate(numbers):
            shared.append(common_length(previous, kept[number]))
            previous = kept[number]
            tails.append(previous[shared[-1] :])
            spans.append(_spans(index, documents[number].trained))
        return cls(
            np.array(numbers, np.int64),
            np.array([len(kept[number]) for number in numbers], np.int64),
            np.array(shared, np.int64),
            np.concatenate(tails),
            np.concatenate(spans),
        )

    def with_columns(
        self, columns: Columns | None = None, token_columns: Columns | None = None
    ) -> "Example":
        """Return the example with these columns beside those that it has."""
        return replace(
            self,
            columns={**self.columns, **(columns or {})},
            token_columns={**self.token_columns, **(token_columns or {})},
        )

    def keeping(self, kept: NDArray[np.bool_]) -> "Example":
        """Return the example with only some documents, given a flag for each by its number."""
        numbered = zip(np.sort(self.numbers), self.documents(), strict=True)
        chosen = {number: document for number, document in numbered if kept[number]}
        rows = np.repeat(kept[: len(self.trained_counts)], self.trained_counts)
        return Example.of(list(chosen.values())).with_columns(
            {name: values[list(chosen)] for name, values in self.columns.items()},
            {name: values[rows] for name, values in self.token_columns.items()},
        )

    @cached_property
    def trained_counts(self) -> Counts:
        """The trained tokens of each document, by its number."""
        owners = self.numbers[self.spans[:, 0]]
        return np.bincount(owners, self.spans[:, 2] - self.spans[:, 1]).astype(np.int64)

    def token_rows(self, numbers: Counts, positions: Counts) -> Counts:
        """Return the rows in `token_columns` of trained tokens, given their documents."""
        owners = self.numbers[self.spans[:, 0]]
        given = np.argsort(owners, kind="stable")
        _, starts, stops = self.spans[given].T
        stride = self.lengths.max() + 1
        span = np.searchsorted(
            owners[given] * stride + stops, numbers * stride + positions, "right"
        )
        return np.cumsum(stops - starts)[span] - (stops[span] - positions)

    @property
    def size(self) -> int:
        """The number of distinct tokens."""
        return len(self.tails)

    @cached_property
    def _branches(self) -> list[_Branch]:
        origins = np.cumsum(self.lengths - self.shared) - self.lengths
        branches: list[_Branch] = []
        for shared, origin in zip(self.shared.tolist(), origins.tolist(), strict=True):
            parent = len(branches) - 1
            while parent >= 0 and branches[parent].shared >= shared:
                parent = branches[parent].parent
            branches.append(_Branch(shared, origin, parent))
        return branches

    def tokens(self, index: int, start: int = 0) -> Tokens:
        """Return the tokens from `start` on of the document at `index` in the sorted order."""
        stop = int(self.lengths[index])
        pieces = [self.tails[:0]]
        while stop > start:
            shared, origin, index = self._branches[index]
            pieces.append(self.tails[origin + max(shared, start) : origin + stop])
            stop = shared
        return np.concatenate(pieces[::-1])

    def documents(self) -> list[Document]:
        """Return the documents in the order in which they were given."""
        masks = [np.zeros(length, bool) for length in self.lengths]
        for index, start, stop in self.spans.tolist():
            masks[index][start:stop] = True
        return [Document(self.tokens(n), masks[n]) for n in np.argsort(self.numbers).tolist()]


def _spans(index: int, trained: NDArray[np.bool_]) -> Counts:
    padded = np.zeros(len(trained) + 1, bool)
    padded[1:-1] = trained[1:]
    edges = (padded[1:] != padded[:-1]).nonzero()[0] + 1
    spans = np.full((len(edges) // 2, 3), index, np.int64)
    spans[:, 1:] = edges.reshape(-1, 2)
    return spans
