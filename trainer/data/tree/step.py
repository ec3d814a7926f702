"""A whole step's layout. It follows from the data and the plan, so the ranks need not talk."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trainer.data.documents import Counts, Example
from trainer.data.tree import order
from trainer.data.tree.batching import Batching
from trainer.data.tree.cutting import RunSizes, even_runs, fewest_runs
from trainer.data.tree.microbatch import Origins, TokenTree


def _prefix_pairs(nodes: Counts, window: int | None = None) -> Counts:
    """Count the pairs of a query and a key that it sees, in a document's first so many nodes."""
    full = np.minimum(nodes, window) if window else nodes
    return full * (full + 1) // 2 + (nodes - full) * full


def _joined(arrays: Sequence[Counts], *shape: int) -> Counts:
    return np.concatenate([np.zeros((0, *shape), np.int64), *arrays])


class StepTree:
    """A step's documents in depth-first order, which can be cut in many ways.

    A document of n tokens has n - 1 nodes, and that is what counts as its tokens.
    """

    def __init__(
        self,
        sequences: Sequence[Sequence[Example]],
        share_prefixes: bool,
        whole_examples: bool = False,
    ) -> None:
        placed = [
            (n, each) for n, some in enumerate(sequences) for each in some if len(each.lengths)
        ]
        self.examples = [example for _, example in placed]
        sort = order.example_by_example if whole_examples else order.depth_first
        arrange = sort if share_prefixes else order.as_given
        documents, common = arrange(self.examples)
        counts = [len(example.lengths) for example in self.examples]
        firsts = np.cumsum([0, *counts])
        lengths = _joined([example.lengths for example in self.examples])
        numbers = _joined([example.numbers for example in self.examples])
        examples = np.repeat(np.arange(len(counts)), counts)
        in_sequence = np.repeat(np.array([n for n, _ in placed], np.int64), counts)
        origins = _origins(in_sequence, examples, numbers, lengths)
        self.origins = Origins(*(column[documents] for column in origins))
        self.indices = documents - firsts[self.origins.examples]  # in its example's own order
        # The documents with which a microbatch may start.
        self.openers = np.flatnonzero((self.indices == 0) | (not whole_examples))
        self.nodes = lengths[documents] - 1
        self.shared = np.maximum(common - 1, 0)  # nodes
        spans = _joined([example.spans for example in self.examples], 3)
        owners = spans[:, 0] + np.repeat(firsts[:-1], [len(each.spans) for each in self.examples])
        owners = np.argsort(documents)[owners]
        self.spans = np.column_stack([owners, spans[:, 1:] - 1])[np.argsort(owners, kind="stable")]
        trained = np.bincount(owners, spans[:, 2] - spans[:, 1], len(documents))
        self.targets = trained.astype(np.int64)

    @property
    def distinct_tokens(self) -> int:
        """What one microbatch of the whole step would compute."""
        return int((self.nodes - self.shared).sum())

    def run_sizes(self, whole: np.ndarray, added: np.ndarray) -> RunSizes:
        """Given each document's sizes, return those of the runs from one opener to another."""
        joined = np.add.reduceat(added, self.openers)
        return RunSizes(joined + (whole - added)[self.openers], joined)


def _origins(sequences: Counts, examples: Counts, numbers: Counts, lengths: Counts) -> Origins:
    given = np.lexsort((numbers, examples))
    starts = np.empty_like(lengths)
    starts[given] = np.cumsum(lengths[given]) - lengths[given]
    totals = np.bincount(sequences, lengths).astype(np.int64)
    offsets = starts - (np.cumsum(totals) - totals)[sequences]
    return Origins(sequences, offsets, examples, numbers)


class StepLayout:
    """The microbatches of all replicas. Arrays of their sizes are (replicas, `count`).

    Replicas take neighbouring runs of the tree, and all have the same number. One that runs out of
    documents gets microbatches that hold nothing but rounding.
    """

    def __init__(self, tree: StepTree, batching: Batching, replicas: int) -> None:
        self.tree = tree
        self._multiple = batching.length_multiple
        depths = np.where(tree.shared >= batching.min_shared, tree.shared, 0)
        limits = []
        self.count = batching.microbatches
        if batching.max_tokens:
            rounded_down = batching.max_tokens // self._multiple * self._multiple
            limits = [(tree.run_sizes(tree.nodes, tree.nodes - depths), float(rounded_down))]
            needed = -(-(len(fewest_runs(limits)) - 1) // replicas)
            self.count = _round_up(max(self.count, needed), batching.count_multiple)
        whole = _cost(tree.nodes, batching) + batching.target_cost * tree.targets
        costs = tree.run_sizes(whole, whole - _cost(depths, batching))
        runs = even_runs(costs, self.count * replicas, limits)
        edges = np.append(tree.openers, len(depths))[runs]
        depths[edges[:-1]] = 0
        self._depths = depths
        shares = -(-np.arange(replicas + 1) * (len(edges) - 1) // replicas)
        slots = np.minimum(shares[:-1, None] + np.arange(self.count + 1), shares[1:, None])
        self._edges = edges[slots]

    def _sums(self, values: Counts) -> Counts:
        return np.diff(np.append(0, np.cumsum(values))[self._edges])

    @cached_property
    def tokens(self) -> Counts:
        """Those that go through the layers, with the rounding."""
        nodes = self._sums(self.tree.nodes - self._depths)
        return -(-np.maximum(nodes, 1) // self._multiple) * self._multiple

    @cached_property
    def documents(self) -> Counts:
        return np.diff(self._edges)

    @cached_property
    def document_tokens(self) -> Counts:
        """A shared token counts in each of its documents. These are also the keys of all paths."""
        return self._sums(self.tree.nodes)

    @cached_property
    def trained_tokens(self) -> Counts:
        """A shared target counts in each document that trains it, and the head computes it once."""
        return self._sums(self.tree.targets)

    def pairs(self, window: int | None = None) -> Counts:
        """Count the pairs of a query and a key that it sees."""
        whole = _prefix_pairs(self.tree.nodes, window)
        return self._sums(whole - _prefix_pairs(self._depths, window))

    def microbatches(self, replica: int) -> list[TokenTree]:
        edges = self._edges[replica].tolist()
        lengths = self.tokens[replica].tolist()
        return [self._microbatch(edges[n], edges[n + 1], size) for n, size in enumerate(lengths)]

    def _microbatch(self, first: int, end: int, length: int) -> TokenTree:
        tree = self.tree
        origins = Origins(*(column[first:end] for column in tree.origins))
        depths = self._depths[first:end]
        edges = np.append(0, np.cumsum(tree.nodes[first:end] - depths))
        tokens = np.zeros(length, np.int64)
        next_tokens = np.zeros(length, np.int64)
        chains = np.column_stack([origins.examples, tree.indices[first:end], depths, edges[:-1]])
        for example, index, depth, start in chains.tolist():
            own = tree.examples[example].tokens(index, depth)
            stop = start + len(own) - 1
            tokens[start:stop] = own[:-1]
            next_tokens[start:stop] = own[1:]
        low, high = np.searchsorted(tree.spans[:, 0], [first, end])
        spans = tree.spans[low:high] - [first, 0, 0]
        return TokenTree(tokens, next_tokens, edges, depths, spans, origins, tree.examples)


def _cost(nodes: Counts, batching: Batching) -> np.ndarray:
    return nodes + batching.pair_cost * _prefix_pairs(nodes)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def lay_out(
    sequences: Sequence[Sequence[Example]], batching: Batching, replicas: int
) -> StepLayout:
    """`sequences` has the examples of each sequence of the global batch."""
    tree = StepTree(sequences, batching.share_prefixes, batching.whole_examples)
    return StepLayout(tree, batching, replicas)
