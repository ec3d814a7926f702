"""One microbatch of a step's tree.

A node is a token together with the one that follows it, so it has one label. A document's *chain*
is the nodes that no earlier document has, and its *path* is all its nodes.

A microbatch is a run of the depth-first order, so the nodes of earlier microbatches that it reads
are one path, its *past*. A microbatch whose nodes are read is a *trunk*, and *lends* them.
"""

from collections.abc import Iterator, Sequence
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


class Ancestor(NamedTuple):
    tree: "TokenTree"
    nodes: int  # how many of its lent nodes, from the first on, belong to the past


@dataclass(frozen=True, eq=False)
class TokenTree:
    """The nodes in depth-first order. From `edges[-1]` on they only round the length up.

    Those belong to no document, and their tokens, positions and weights are 0. A trunk also lists
    the documents that pass through it, each as far as it does.
    """

    tokens: Counts
    next_tokens: Counts
    edges: Counts  # document d's chain is edges[d] to edges[d + 1], and may be empty
    depths: Counts  # for each document, how many nodes of its path precede its chain
    spans: Counts  # a row for each run of trained nodes: document, first and end position
    origins: Origins
    step_examples: Sequence[Example]  # which `origins.examples` indexes
    number: int = 0  # among its replica's microbatches
    parent: int = -1  # the nearest trunk whose backward must wait for its own
    last_reader: int = -1  # the last microbatch that borrows from it
    ancestors: tuple[Ancestor, ...] = ()  # those that it borrows from, the root first
    first_document: int = 0  # the index in the step of its document 0
    continued: int = 0  # how many documents, at the end of the list, go on in later microbatches
    is_row_slice: bool = False  # then its ancestors are all the earlier slices of its row
    # In generation, chain n goes on from chain n of the turn before, unless its depth is 0.
    is_decoding: bool = False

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

    @property
    def past(self) -> int:
        """The number of nodes that it borrows."""
        return int(self.depths[0]) if self.documents else 0

    @cached_property
    def borrowed(self) -> Counts:
        """For each document, how many nodes of its path lie in the past."""
        return np.minimum.accumulate(self.depths)

    @property
    def ended(self) -> int:
        """The number of documents that end here."""
        return self.documents - self.continued

    @property
    def lends(self) -> bool:
        return self.last_reader > self.number

    @property
    def lent(self) -> list[Run]:
        """The nodes that later microbatches read. They are adjacent on one path."""
        return self.paths[self.ended] if self.continued else []

    @property
    def lent_from(self) -> int:
        """The position of the first lent node."""
        return int(self.borrowed[self.ended]) if self.continued else 0

    @property
    def exits(self) -> Counts:
        """The depths at which later microbatches leave the lent nodes, in ascending order."""
        return np.unique(self.lengths[self.ended :])

    @cached_property
    def paths(self) -> list[list[Run]]:
        """Each document's nodes after the borrowed ones, as parts of chains."""
        return [path.copy() for path, _ in self._walk()]

    def _walk(self) -> Iterator[tuple[list[Run], list[Run]]]:
        """For each document, yield its path and what it lacks of the path before."""
        path: list[Run] = []
        length = 0
        own_depths = (self.depths - self.borrowed).tolist()
        for depth, chain in zip(own_depths, pairwise(self.edges.tolist()), strict=True):
            left = []
            while length > depth:
                start, stop = path.pop()
                length -= stop - start
                kept = max(0, depth - length)
                left.append((start + kept, stop))
                if kept:
                    path.append((start, start + kept))
                    length = depth
            if chain[0] < chain[1]:
                path.append(chain)
                length += chain[1] - chain[0]
            yield path, left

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
                borrowed = int(self.borrowed[document])
                own = _between(self.paths[document], first - borrowed, end - borrowed)
                runs += [(document, run) for run in own]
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
        runs = np.array([run for _, run in self.trained_runs], np.int64).reshape(-1, 2)
        starts, stops = (np.bincount(edges, minlength=len(self) + 1) for edges in runs.T)
        return np.cumsum(starts - stops)[:-1]

    @cached_property
    def labels(self) -> Counts:
        return np.where(self.weights > 0, self.next_tokens, IGNORED)

    @cached_property
    def document_ranges(self) -> Counts:
        """Two rows: each node belongs to the documents from the first up to the second."""
        ranges = np.zeros((2, len(self)), np.int64)
        ranges[0, : self.edges[-1]] = np.repeat(np.arange(self.documents), np.diff(self.edges))
        ranges[1, : self.edges[-1]] = self.documents
        for document, (_, left) in enumerate(self._walk()):
            for start, stop in left:
                ranges[1, start:stop] = document
        return ranges


def _between(path: list[Run], first: int, end: int) -> list[Run]:
    """Return the part of a path from its node number `first` up to `end`."""
    runs = []
    position = 0
    for start, stop in path:
        low = start + max(first - position, 0)
        high = min(stop, start + end - position)
        if low < high:
            runs.append((low, high))
        position += stop - start
    return runs
