"""Where each target of a microbatch comes from. Its columns are looked up by that alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainer.data.documents import Columns, Counts, Example
from trainer.losses.loss import ColumnNames


@dataclass(frozen=True, eq=False)
class TargetOrigins:
    """A node is a target once for each document that trains it.

    Each array has a value for each target, and the targets are in the order of their nodes.
    """

    step_examples: Sequence[Example]
    nodes: Counts  # its index in the microbatch
    examples: Counts  # the index of its example in `step_examples`
    numbers: Counts  # of its document in that example
    positions: Counts  # of its label in that document

    @cached_property
    def indices(self) -> Counts:
        """Each target's index among its document's trained tokens."""
        indices = np.empty_like(self.nodes)
        for example, own in self._by_example():
            numbers = self.numbers[own]
            firsts = np.cumsum(example.trained_counts) - example.trained_counts
            indices[own] = example.token_rows(numbers, self.positions[own]) - firsts[numbers]
        return indices

    @cached_property
    def columns(self) -> Columns:
        """Both kinds of columns, with a row for each target. NaN stands for a missing number."""
        columns: dict[str, np.ndarray] = {}
        for example, own in self._by_example():
            numbers = self.numbers[own]
            found = {name: values[numbers] for name, values in example.columns.items()}
            if example.token_columns:
                rows = example.token_rows(numbers, self.positions[own])
                found |= {name: values[rows] for name, values in example.token_columns.items()}
            for name, values in found.items():
                if name not in columns:
                    missing = np.nan if values.dtype.kind == "f" else 0
                    shape = len(self.nodes), *values.shape[1:]
                    columns[name] = np.full(shape, missing, values.dtype)
                columns[name][own] = values
        return columns

    @cached_property
    def column_names(self) -> list[ColumnNames]:
        """Those of each example that has targets here."""
        examples = (example for example, _ in self._by_example())
        return [ColumnNames(tuple(each.columns), tuple(each.token_columns)) for each in examples]

    @cached_property
    def documents(self) -> Counts:
        """Numbers the documents from 0: example by example, and each in the order given."""
        stride = self.numbers.max(initial=0) + 1
        return np.unique(self.examples * stride + self.numbers, return_inverse=True)[1]

    def _by_example(self) -> Iterator[tuple[Example, Counts]]:
        """Yield each example that has targets here, with the indices of those."""
        if not self.step_examples:  # a slice of a row has none
            return
        order = np.argsort(self.examples, kind="stable")
        present, starts = np.unique(self.examples[order], return_index=True)
        for example, own in zip(present.tolist(), np.split(order, starts)[1:], strict=True):
            yield self.step_examples[example], own
