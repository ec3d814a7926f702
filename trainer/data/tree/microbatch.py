"""One microbatch of a step's tree.

A node is a token together with the one that follows it, so it has one label. A document's *chain*
is the nodes that no earlier document of the microbatch has, and its *path* is all its nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.data.documents import Counts, Example
from trainer.data.sequences import IGNORED
from trainer.data.tree.targets import TargetOrigins

Run = tuple[int, int]  # the start and stop of adjacent nodes


class Origins(NamedTuple):
    """Where each document comes from."""

    sequences: Counts  # the index of its sequence in the global batch
    offsets: Counts  # of its first token, with that sequence's documents end to end
    examples: Counts  # the index of its example in the step
    numbers: Counts  # its place in that example


@dataclass(frozen=True, eq=False)
class TokenTree:
    """The nodes in depth-first order. From `edges[-1]` on they only round the length up.

    Those belong to no document, and their tokens, positions and weights are 0.
    """

    tokens: Counts
    next_tokens: Counts
    edges: Counts  # document d's chain is edges[d] to edges[d + 1], and may be empty
    depths: Counts  # for each document, how many nodes of its path precede its chain
    spans: Counts  # a row for each run of trained nodes: document, first and end position
    origins: Origins
    step_examples: Sequence[Example]  # which `origins.examples` indexes

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def documents(self) -> int:
        return len(self.depths)

    @property
    def lengths(self) -> Counts:
        """The number of nodes on each document's path."""
        return self.depths + np.diff(self.edges)

    @cached_property
    def positions(self) -> Counts:
        """Each node's depth."""
        positions = np.zeros(len(self), np.int64)
        shifts = np.repeat(self.depths - self.edges[:-1], np.diff(self.edges))
        positions[: len(shifts)] = np.arange(len(shifts)) + shifts
        return positions

    @cached_property
    def paths(self) -> list[list[Run]]:
        """Each document's nodes from the root on, as parts of chains. None is empty."""
        paths: list[list[Run]] = []
        path: list[Run] = []
        length = 0
        for depth, chain in zip(self.depths.tolist(), pairwise(self.edges.tolist()), strict=True):
            while length > depth:
                start, stop = path.pop()
                length -= stop - start
                if length < depth:
                    path.append((start, start + depth - length))
                    length = depth
            if chain[0] < chain[1]:
                path.append(chain)
                length += chain[1] - chain[0]
            paths.append(path.copy())
        return paths

    @cached_property
    def trained_runs(self) -> list[tuple[int, Run]]:
        """The nodes that each document trains, in the order of documents and then of positions."""
        depths = self.depths.tolist()
        shifts = (self.edges[:-1] - self.depths).tolist()
        runs = []
        for document, first, end in self.spans.tolist():
            if first >= depths[document]:
                runs.append((document, (shifts[document] + first, shifts[document] + end)))
            else:
                runs += [(document, run) for run in _between(self.paths[document], first, end)]
        return runs

    @cached_property
    def targets(self) -> TargetOrigins:
        runs = np.array([(document, *run) for document, run in self.trained_runs], np.int64)
        documents, starts, stops = runs.reshape(-1, 3).T
        lengths = stops - starts
        nodes = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
        order = np.argsort(nodes, kind="stable")
        documents = np.repeat(documents, lengths)[order]
        return TargetOrigins(
            self.step_examples,
            nodes=nodes[order],
            examples=self.origins.examples[documents],
            numbers=self.origins.numbers[documents],
            positions=self.positions[nodes[order]] + 1,
        )

    @cached_property
    def weights(self) -> Counts:
        """For each node, the number of documents that train it."""
        weights = np.zeros(len(self), np.int64)
        for _, (start, stop) in self.trained_runs:
            weights[start:stop] += 1
        return weights

    @cached_property
    def labels(self) -> Counts:
        return np.where(self.weights > 0, self.next_tokens, IGNORED)

    @cached_property
    def document_ranges(self) -> Counts:
        """Two rows: each node belongs to the documents from the first up to the second."""
        ranges = np.zeros((2, len(self)), np.int64)
        ranges[0, : self.edges[-1]] = np.repeat(np.arange(self.documents), np.diff(self.edges))
        for document, path in enumerate(self.paths):
            for start, stop in path:
                ranges[1, start:stop] = document + 1
        return ranges


def _between(path: list[Run], first: int, end: int) -> list[Run]:
    """Return the part of a path from position `first` up to `end`."""
    runs = []
    position = 0
    for start, stop in path:
        low = start + max(first - position, 0)
        high = min(stop, start + end - position)
        if low < high:
            runs.append((low, high))
        position += stop - start
    return runs
