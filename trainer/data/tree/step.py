"""A whole step's layout. It follows from the data and the plan, so the ranks need not talk."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from trainer.data.documents import Counts, Example
from trainer.data.tree import order
from trainer.data.tree.batching import Batching
from trainer.data.tree.cutting import RunSizes, even_runs, fewest_runs
from trainer.data.tree.microbatch import Ancestor, Origins, TokenTree
from trainer.data.tree.trunks import Cuts, Pieces, cut_with_trunks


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

    def piece_sizes(self, whole: np.ndarray, added: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given each document's sizes, return those of the pieces from one opener to the next."""
        joined = np.add.reduceat(added, self.openers)
        return joined + (whole - added)[self.openers], joined

    def run_sizes(self, whole: np.ndarray, added: np.ndarray) -> RunSizes:
        return RunSizes(*self.piece_sizes(whole, added))


def _origins(sequences: Counts, examples: Counts, numbers: Counts, lengths: Counts) -> Origins:
    given = np.lexsort((numbers, examples))
    starts = np.empty_like(lengths)
    starts[given] = np.cumsum(lengths[given]) - lengths[given]
    totals = np.bincount(sequences, lengths).astype(np.int64)
    offsets = starts - (np.cumsum(totals) - totals)[sequences]
    return Origins(sequences, offsets, examples, numbers)


def _cuts_apart(tree: StepTree, batching: Batching, replicas: int) -> Cuts:
    """Without trunks, each microbatch computes its first document whole."""
    depths = np.where(tree.shared >= batching.min_shared, tree.shared, 0)
    limits = []
    count = batching.microbatches
    if batching.token_limit:
        limits = [(tree.run_sizes(tree.nodes, tree.nodes - depths), float(batching.token_limit))]
        count = batching.count_for(-(-(len(fewest_runs(limits)) - 1) // replicas))
    whole = _cost(tree.nodes, batching) + batching.target_cost * tree.targets
    costs = tree.run_sizes(whole, whole - _cost(depths, batching))
    runs = even_runs(costs, count * replicas, limits)
    edges = np.append(tree.openers, len(depths))[runs]
    depths[edges[:-1]] = 0
    shares = -(-np.arange(replicas + 1) * (len(edges) - 1) // replicas)
    slots = np.minimum(shares[:-1, None] + np.arange(count + 1), shares[1:, None])
    parents = np.full((replicas, count), -1)
    return Cuts(depths, edges[slots], np.zeros_like(slots), parents, [[()] * count] * replicas)


def _cuts_with_trunks(tree: StepTree, batching: Batching, replicas: int) -> Cuts:
    openers = tree.openers
    shared = tree.shared.copy()
    last_cuts = tree.nodes[openers] - 1
    if batching.whole_examples:  # no trunk may hold a token that the example trains
        first_spans = np.searchsorted(tree.spans[:, 0], openers)
        last_cuts = np.minimum(last_cuts, np.minimum.reduceat(tree.spans[:, 1], first_spans))
        shared[openers] = np.minimum(shared[openers], last_cuts)
    depths = np.where(shared >= batching.min_shared, shared, 0)
    untrained = tree.nodes - tree.targets
    whole = _cost(tree.nodes, batching) + batching.target_cost * tree.targets
    before = _cost(depths, batching) + batching.target_cost * np.maximum(depths - untrained, 0)
    inner = depths.copy()
    inner[openers] = tree.nodes[openers]
    pieces = Pieces(
        shared=depths[openers],
        forks=np.minimum.reduceat(inner, openers),
        tokens=tree.piece_sizes(tree.nodes, tree.nodes - depths),
        costs=tree.piece_sizes(whole, whole - before),
        untrained=untrained[openers],
        last_cuts=last_cuts * batching.slices,
    )
    cuts = cut_with_trunks(pieces, batching, replicas)
    depths[openers] = cuts.depths
    return cuts._replace(depths=depths, edges=np.append(openers, len(depths))[cuts.edges])


def _cuts(tree: StepTree, batching: Batching, replicas: int) -> Cuts:
    """Unless it slices, a step never has more microbatches for its trunks than without them."""
    if not (batching.open_trunks and len(tree.nodes)):
        return _cuts_apart(tree, batching, replicas)
    cuts = _cuts_with_trunks(tree, batching, replicas)
    if batching.slices or cuts.microbatches == batching.count_for(0):
        return cuts
    return min(cuts, _cuts_apart(tree, batching, replicas), key=lambda each: each.microbatches)


class StepLayout:
    """The microbatches of all replicas. Arrays of their sizes are (replicas, `count`).

    Replicas take neighbouring runs of the tree, and all have the same number. One that runs out of
    documents gets microbatches that hold nothing but rounding.
    """

    def __init__(self, tree: StepTree, batching: Batching, replicas: int) -> None:
        self.tree = tree
        self._multiple = batching.length_multiple
        cuts = _cuts(tree, batching, replicas)
        self.count = cuts.microbatches
        self.parents = cuts.parents  # the nearest trunk that each microbatch waits for, or -1
        self._depths = cuts.depths
        self._edges = cuts.edges
        self._reaches = cuts.reaches
        # Where each cut lies in its document, and where that document's chain begins.
        self._chain_starts = np.append(cuts.depths, 0)[cuts.edges]
        self._cut_positions = self._chain_starts + cuts.into

    def _sums(self, values: Counts) -> Counts:
        """Sum over the documents that end in each microbatch."""
        return np.diff(np.append(0, np.cumsum(values))[self._edges])

    def _own(self, size: Callable[[Counts], Counts]) -> Counts:
        """Sum over each microbatch's nodes, given the `size` of a document's first so many."""
        cut_off = size(self._cut_positions) - size(self._chain_starts)
        return self._sums(size(self.tree.nodes) - size(self._depths)) + np.diff(cut_off)

    @cached_property
    def tokens(self) -> Counts:
        """Those that go through the layers, with the rounding."""
        nodes = self._own(lambda nodes: nodes)
        return -(-np.maximum(nodes, 1) // self._multiple) * self._multiple

    @cached_property
    def documents(self) -> Counts:
        """A sliced document counts in each of its slices."""
        return np.diff(self._edges) + self._is_sliced

    @property
    def _is_sliced(self) -> np.ndarray:
        """Whether each microbatch ends inside a document."""
        return (self._cut_positions > self._chain_starts)[:, 1:]

    @cached_property
    def document_tokens(self) -> Counts:
        """A shared token counts in each of its documents, and a document where it ends."""
        return self._sums(self.tree.nodes)

    @cached_property
    def keys(self) -> Counts:
        """The keys of all chains' paths, with the borrowed ones."""
        return self.document_tokens + self._cut_positions[:, 1:] * self._is_sliced

    @cached_property
    def trained_tokens(self) -> Counts:
        """The targets, counted as `document_tokens` are. The head computes a shared one once."""
        return self._sums(self.tree.targets)

    @cached_property
    def targets(self) -> Counts:
        """The rows of the head, but for nodes that only a later document than their own trains."""
        owners, firsts, ends = self.tree.spans.T
        chains = self.tree.nodes - self._depths
        chain_edges = np.append(0, np.cumsum(chains))
        lengths = np.maximum(ends - np.maximum(firsts, self._depths[owners]), 0)
        stops = chain_edges[owners] + np.maximum(ends - self._depths[owners], 0)
        cuts = chain_edges[self._edges] + self._cut_positions - self._chain_starts
        spans = np.searchsorted(stops, cuts, "right")
        begun = np.maximum(cuts - np.append(stops - lengths, chain_edges[-1])[spans], 0)
        return np.diff(np.append(0, np.cumsum(lengths))[spans] + begun)

    def pairs(self, window: int | None = None) -> Counts:
        """Count the pairs of a query and a key that it sees."""
        return self._own(partial(_prefix_pairs, window=window))

    @cached_property
    def borrowed_tokens(self) -> Counts:
        """The length of each microbatch's past."""
        return np.array([[max(reach, default=0) for reach in own] for own in self._reaches])

    def _lenders(self, replica: int) -> list[list[tuple[int, int]]]:
        """For each microbatch, the trunks that hold its past, each with its number of nodes."""
        found = []
        trunks: list[int] = []
        for number, reach in enumerate(self._reaches[replica]):
            del trunks[len(reach) :]
            held = zip(trunks, pairwise((0, *reach)), strict=True)
            found.append([(trunk, stop - start) for trunk, (start, stop) in held if start < stop])
            trunks.append(number)
        return found

    def microbatches(self, replica: int) -> list[TokenTree]:
        lenders = self._lenders(replica)
        last_readers = {trunk: number for number, own in enumerate(lenders) for trunk, _ in own}
        trees: list[TokenTree] = []
        for number, own in enumerate(lenders):
            ancestors = tuple(Ancestor(trees[trunk], nodes) for trunk, nodes in own)
            trees.append(self._microbatch(replica, number, last_readers.get(number, -1), ancestors))
        return trees

    def _microbatch(
        self, replica: int, number: int, last_reader: int, ancestors: tuple[Ancestor, ...]
    ) -> TokenTree:
        tree = self.tree
        first, end = self._edges[replica, number : number + 2].tolist()
        depths, lengths = self._extents(replica, number, last_reader)
        stop = first + len(depths)
        origins = Origins(*(column[first:stop] for column in tree.origins))
        edges = np.append(0, np.cumsum(lengths - depths))
        tokens = np.zeros(self.tokens[replica, number], np.int64)
        next_tokens = np.zeros_like(tokens)
        columns = origins.examples, tree.indices[first:stop], depths, edges[:-1], edges[1:]
        for example, index, depth, low, high in np.column_stack(columns)[lengths > depths].tolist():
            own = tree.examples[example].tokens(index, depth)
            tokens[low:high] = own[: high - low]
            next_tokens[low:high] = own[1 : high - low + 1]
        low, high = np.searchsorted(tree.spans[:, 0], [first, stop])
        spans = tree.spans[low:high] - [first, 0, 0]
        spans[:, 1] = np.maximum(spans[:, 1], np.minimum.accumulate(depths)[spans[:, 0]])
        spans[:, 2] = np.minimum(spans[:, 2], lengths[spans[:, 0]])
        return TokenTree(
            tokens,
            next_tokens,
            edges,
            depths,
            spans[spans[:, 1] < spans[:, 2]],
            origins,
            tree.examples,
            number=number,
            parent=int(self.parents[replica, number]),
            last_reader=last_reader,
            ancestors=ancestors,
            first_document=first,
            continued=stop - end,
        )

    def _extents(self, replica: int, number: int, last_reader: int) -> tuple[Counts, Counts]:
        """Return the positions at which the microbatch's chains start and stop.

        A trunk has further chains: that of a sliced document, and an empty one for each document
        that only passes through it.
        """
        edges = self._edges[replica]
        first, end = edges[number : number + 2]
        start, cut = self._cut_positions[replica, number : number + 2]
        depths = self._depths[first : end + self._is_sliced[replica, number]].copy()
        depths[:1] = start
        lengths = self.tree.nodes[first:end]
        if last_reader < 0:
            return depths, lengths
        later = self._depths[end + 1 : edges[last_reader + 1] + 1]
        passing = np.minimum.accumulate(np.append(cut, later))
        lengths = np.append(lengths, passing[passing > depths.min()])
        return np.append(depths, lengths[len(depths) :]), lengths


def _cost(nodes: Counts, batching: Batching) -> np.ndarray:
    return nodes + batching.pair_cost * _prefix_pairs(nodes)


def lay_out(
    sequences: Sequence[Sequence[Example]], batching: Batching, replicas: int
) -> StepLayout:
    """`sequences` has the examples of each sequence of the global batch."""
    tree = StepTree(sequences, batching.share_prefixes, batching.whole_examples)
    return StepLayout(tree, batching, replicas)
