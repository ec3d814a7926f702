"""Examples in a cache entry.

`tokens` holds each example's distinct tokens, from its entry in `starts` on. An example of one
document has its mask in `trained`. One of several has a record in `trees`, between two
`tree_edges`. A source without such examples has neither of those arrays.
"""

from array import array
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.documents import Document, Example
from trainer.data.store import cache
from trainer.data.store.columns import with_stored_columns


class TreeWriter:
    """Writes the records. Its caller writes the tokens and masks that it returns."""

    def __init__(self, writer: cache.Writer) -> None:
        self._writer = writer
        self._edges = array("q", [0])
        self._records: list[NDArray[np.int64]] = []

    def add(self, documents: list[Document]) -> Document:
        """Take the next example, and return what is stored for it in `tokens` and `trained`."""
        if len(documents) == 1:
            self._edges.append(self._edges[-1])
            return documents[0]
        tree = Example.of(documents)
        parts = ([len(tree.numbers)], tree.numbers, tree.lengths, tree.shared, tree.spans.ravel())
        self._records.append(np.concatenate(parts))
        self._edges.append(self._edges[-1] + len(self._records[-1]))
        return Document(tree.tails, np.zeros(tree.size, bool))

    def flush(self) -> None:
        if self._records:
            self._writer.append("trees", np.concatenate(self._records), "<i8")
            self._records = []

    def finish(self) -> None:
        self.flush()
        if self._edges[-1]:
            self._writer.append("tree_edges", self._edges, "<i8")


def has_trees(entry: cache.CacheEntry) -> bool:
    return "trees" in entry.arrays


def read_example(entry: cache.CacheEntry, number: int) -> Example:
    return with_stored_columns(_read_tree(entry, number), entry, number)


class Extent(NamedTuple):
    """How large an example is."""

    lengths: list[int]  # of its documents, as they were given
    size: int  # its distinct tokens
    trained: int
    needed: int  # the positions up to its last trained token

    @classmethod
    def of(cls, example: Example) -> "Extent":
        spans = example.spans.tolist()
        return cls(
            example.lengths[example.numbers.argsort()].tolist(),
            example.size,
            sum(stop - start for _, start, stop in spans),
            max((stop - 1 for _, _, stop in spans), default=0),
        )


def read_extent(entry: cache.CacheEntry, number: int) -> Extent:
    """Most chats are one document, whose mask says all."""
    if has_trees(entry):
        return Extent.of(_read_tree(entry, number))
    mask = entry.arrays["trained"].read(*_token_range(entry, number)).tobytes()
    return Extent([len(mask)], len(mask), mask.count(1, 1), mask.rfind(1))


def _token_range(entry: cache.CacheEntry, number: int) -> tuple[int, int]:
    first, *following = entry.arrays["starts"].read(number, number + 2).tolist()
    return first, following[0] if following else entry.arrays["tokens"].length


def _read_tree(entry: cache.CacheEntry, number: int) -> Example:
    arrays = entry.arrays
    first, end = _token_range(entry, number)
    tokens = arrays["tokens"].read(first, end).astype(np.int32)
    if has_trees(entry):
        low, high = arrays["tree_edges"].read(number, number + 2).tolist()
        if low < high:
            record = arrays["trees"].read(low, high)
            spans_at = 1 + 3 * int(record[0])
            numbers, lengths, shared = record[1:spans_at].reshape(3, -1)
            return Example(numbers, lengths, shared, tokens, record[spans_at:].reshape(-1, 3))
    return Example.of([Document(tokens, arrays["trained"].read(first, end))])


def first_tree(entry: cache.CacheEntry) -> Example | None:
    """Return the first example that has several documents."""
    if not has_trees(entry):
        return None
    edges = entry.arrays["tree_edges"]
    return read_example(entry, bisect_right(range(edges.length), 0, key=edges.__getitem__) - 1)


def truncated(example: Example, length: int) -> Example:
    """Cut each document to `length` tokens, and leave out those with nothing left to train.

    Token columns stay right only if no trained token is cut.
    """
    if max(example.lengths.tolist(), default=0) <= length:
        return example
    spans = example.spans[example.spans[:, 1] < length]
    kept, spans[:, 0] = np.unique(spans[:, 0], return_inverse=True)
    spans[:, 2] = np.minimum(spans[:, 2], length)
    lengths = np.minimum(example.lengths[kept], length)
    shared = np.zeros(len(kept), np.int64)
    tails = [example.tails[:0]]
    for n, index in enumerate(kept.tolist()):
        if n:  # Sorted documents share as much as the least of the neighbours between them.
            shared[n] = min(length, example.shared[kept[n - 1] + 1 : index + 1].min())
        tails.append(example.tokens(index, int(shared[n]))[: lengths[n] - shared[n]])
    return replace(
        example,
        numbers=example.numbers[kept],
        lengths=lengths,
        shared=shared,
        tails=np.concatenate(tails),
        spans=spans,
    )
