"""What precedes each chain of a microbatch, for layers that carry a state from token to token.

Such a layer needs nothing of a path but its end. So a trunk lends one row for each of its *exits*,
the nodes after which a chain of a later microbatch starts.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.data.documents import Counts
from trainer.data.tree.microbatch import TokenTree
from trainer.nn.batch import Batch


class Chains(NamedTuple):
    """A chain's parent is the node before its first one.

    A negative parent lies outside the microbatch: -1 is none, and from -2 down come the exits of
    the ancestors, end to end.
    """

    edges: Counts
    parents: Counts
    exits: Counts  # its own
    borrowed: int  # the number of the ancestors' exits

    @classmethod
    def of(cls, tree: TokenTree | None, lengths: tuple[int, ...]) -> "Chains":
        """The tokens that round a tree up are a chain with no parent, as a row's documents are."""
        edges = np.cumsum([0, *lengths])
        parents = np.full(len(lengths), -1)
        if tree is None:
            return cls(edges, parents, edges[:0], 0)
        if tree.is_decoding:  # every chain's end is an exit
            continued = np.flatnonzero(tree.depths)
            parents[continued] = -2 - continued
            return cls(edges, parents, tree.edges[1:] - 1, tree.documents if len(continued) else 0)
        outside, borrowed = _borrowed_exits(tree)
        for chain, document in enumerate(np.flatnonzero(np.diff(tree.edges)).tolist()):
            *before, _ = tree.paths[document]
            parents[chain] = before[-1][1] - 1 if before else outside[int(tree.depths[document])]
        return cls(edges, parents, _own_exits(tree), borrowed)


def chain_lengths(batch: Batch) -> tuple[int, ...]:
    sequences, seq_len = batch.tokens.shape
    return tuple(batch.documents.lengths) if batch.documents else (seq_len,) * sequences


def _borrowed_exits(tree: TokenTree) -> tuple[dict[int, int], int]:
    """The parent of a chain that leaves the past at each depth, and the number of all exits."""
    parents = {0: -1}
    count = 0
    for trunk, nodes in tree.ancestors:
        for depth in trunk.exits.tolist():
            count += 1
            if depth <= trunk.lent_from + nodes:  # the others lie on another branch
                parents[depth] = -1 - count
    return parents, count


def _own_exits(tree: TokenTree) -> Counts:
    if not tree.lent:
        return np.zeros(0, np.int64)
    lent = np.concatenate([np.arange(*run) for run in tree.lent])
    return lent[tree.exits - tree.lent_from - 1]


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Each form is the one whose backward adds repeated rows in a fixed order on its device."""
    return rows[index] if rows.is_cuda else rows.index_select(0, index)


def spread(rows: Tensor, slots: Tensor, length: int) -> Tensor:
    """Put each row in its slot, among zeros."""
    return rows.new_zeros(length, *rows.shape[1:]).index_put_((slots,), rows)
