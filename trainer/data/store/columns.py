"""The columns of the examples in a cache entry.

`values` holds them end to end. For each example and each column, `value_edges` has two runs: a
value for each document, and one for each trained token. At most one of the two is not empty.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise

from trainer.data.documents import Example
from trainer.data.records.numbers import Values
from trainer.data.store import cache


class ColumnWriter:
    def __init__(self, writer: cache.Writer, names: Sequence[str]) -> None:
        self._writer = writer
        self._names = names
        self._edges = array("q", [0])
        self._values = array("f")
        self._written = 0

    @property
    def names(self) -> list[str]:
        """The stored columns: none if no example has a value."""
        return list(self._names) if self._edges[-1] else []

    def add(self, parts: Sequence[tuple[Values, int]]) -> None:
        """Take the next example, as the values of its records with their numbers of documents."""
        for name in self._names:
            own = [(values[name], count) for values, count in parts if name in values]
            for value, count in own:
                self._values.extend(() if isinstance(value, list) else [value] * count)
            self._edges.append(self._written + len(self._values))
            for value, _ in own:
                self._values.extend(value if isinstance(value, list) else ())
            self._edges.append(self._written + len(self._values))

    def flush(self) -> None:
        if self._values:
            self._writer.append("values", self._values, "<f4")
            self._written += len(self._values)
            self._values = array("f")

    def finish(self) -> None:
        self.flush()
        if self.names:
            self._writer.append("value_edges", self._edges, "<i8")


def with_stored_columns(example: Example, entry: cache.CacheEntry, number: int) -> Example:
    if not (names := entry.facts["columns"]):
        return example
    runs = 2 * len(names)
    edges = entry.arrays["value_edges"].read(number * runs, (number + 1) * runs + 1)
    values = entry.arrays["values"].read(int(edges[0]), int(edges[-1]))
    found = [values[first:end] for first, end in pairwise((edges - edges[0]).tolist())]
    of_documents, of_tokens = (
        {name: run for name, run in zip(names, found[kind::2], strict=True) if len(run)}
        for kind in (0, 1)
    )
    return example.with_columns(of_documents, of_tokens)
