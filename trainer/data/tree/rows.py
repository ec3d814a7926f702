"""Cuts rows of text into slices, each of which is a microbatch and the parent of the next."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from trainer.data.documents import Counts
from trainer.data.sequences import IGNORED, Sequences
from trainer.data.tree.microbatch import Ancestor, Origins, TokenTree


def unpadded_lengths(rows: Sequences) -> Counts:
    """Count all but the zeros that fill a row up. A row that has no target counts as empty."""
    is_target = rows.labels != IGNORED
    is_used = is_target | (rows.tokens != 0)
    return (is_used.shape[1] - is_used[:, ::-1].argmax(axis=1)) * is_target.any(axis=1)


def row_slices(
    rows: Sequences, lengths: Sequence[int], global_indices: Sequence[int]
) -> list[TokenTree]:
    """Cut every row into slices of these lengths. Its padding becomes their rounding."""
    trees: list[TokenTree] = []
    slices = [range(*edges) for edges in pairwise(accumulate(lengths, initial=0))]
    for n, unpadded in enumerate(unpadded_lengths(rows).tolist()):
        row = Sequences(*(column[n, :unpadded] for column in rows))
        first = len(trees)
        for own in slices:
            past = int(row.positions[own.start]) if own.start < unpadded else 0
            ancestors = tuple(
                Ancestor(tree, max(0, theirs.stop - max(theirs.start, own.start - past)))
                for tree, theirs in zip(trees[first:], slices, strict=False)
            )
            last = first + len(slices) - 1
            trees.append(_slice(row, own, global_indices[n], len(trees), last, ancestors))
    return trees


def _slice(
    row: Sequences,
    own: range,
    global_index: int,
    number: int,
    last_reader: int,
    ancestors: tuple[Ancestor, ...],
) -> TokenTree:
    """The row's arrays have one dimension, and no padding."""
    tokens, labels, positions = (column[own.start : own.stop] for column in row)
    is_start = positions == 0
    is_start[:1] = True
    starts = np.flatnonzero(is_start)
    documents = np.cumsum(is_start) - 1
    is_target = labels != IGNORED
    # A token's span goes on if the next token is a target of the same document.
    goes_on = np.append(is_target[1:] & ~is_start[1:], False)[: len(tokens)] & is_target
    firsts = is_target & ~np.roll(goes_on, 1)
    lasts = is_target & ~goes_on
    rounding = 0, len(own) - len(tokens)
    origins = Origins(
        sequences=np.full_like(starts, global_index),
        offsets=own.start + starts - positions[starts],
        examples=np.zeros_like(starts),
        numbers=np.arange(len(starts)),
    )
    return TokenTree(
        np.pad(tokens, rounding),
        np.pad(np.where(is_target, labels, 0), rounding),
        edges=np.append(starts, len(tokens)),
        depths=positions[starts],
        spans=np.column_stack([documents[firsts], positions[firsts], positions[lasts] + 1]),
        origins=origins,
        step_examples=(),
        number=number,
        parent=number - 1 if ancestors else -1,
        last_reader=last_reader,
        ancestors=ancestors,
        continued=int(row.positions[own.stop : own.stop + 1].any()),
        is_row_slice=True,
    )
