"""Sorts a step's documents, which puts their prefix tree in depth-first order."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.data.documents import Counts, Example, common_length

_WIDTH = np.dtype(np.int32).itemsize
_FIRST_MARGIN = 16  # tokens


class Order(NamedTuple):
    """Each array has a value for each document, in the order in which they are laid out."""

    documents: Counts  # its index among the documents of all examples end to end
    common: Counts  # the number of tokens that it and the one before start with


def as_given(examples: Sequence[Example]) -> Order:
    count = sum(len(example.lengths) for example in examples)
    return Order(np.arange(count), np.zeros(count, np.int64))


def depth_first(examples: Sequence[Example]) -> Order:
    """An example is sorted already, so only those that interleave are taken apart."""
    starts = np.cumsum([0, *(len(example.lengths) for example in examples)]).tolist()
    documents = [np.zeros(0, np.int64)]
    common = [np.zeros(0, np.int64)]
    for members, common_with_previous in _subtrees(examples):
        indices = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in members])
        own = _merged([examples[n] for n in members])
        own.common[0] = common_with_previous
        documents.append(indices[own.documents])
        common.append(own.common)
    return Order(np.concatenate(documents), np.concatenate(common))


def example_by_example(examples: Sequence[Example]) -> Order:
    """Sort the examples by their first documents, and take none apart."""
    starts = np.cumsum([0, *(len(example.lengths) for example in examples)]).tolist()
    firsts = [example.tails[: example.lengths[0]] for example in examples]
    documents = [np.zeros(0, np.int64)]
    common = [np.zeros(0, np.int64)]
    previous = np.zeros(0, np.int32)
    for n in sorted(range(len(examples)), key=lambda n: firsts[n].tobytes()):
        example = examples[n]
        documents.append(np.arange(starts[n], starts[n + 1]))
        common.append(np.append(common_length(previous, firsts[n]), example.shared[1:]))
        previous = example.tokens(len(example.lengths) - 1)
    return Order(np.concatenate(documents), np.concatenate(common))


def _subtrees(examples: Sequence[Example]) -> Iterator[tuple[list[int], int]]:
    """Yield the groups of examples that interleave, each with its prefix in common with the last.

    An example that leaves the prefix of all of a group's documents sorts after all of them.
    """
    firsts = [example.tails[: example.lengths[0]] for example in examples]
    members: list[int] = []
    opening = 0
    root = 0
    for n in sorted(range(len(examples)), key=lambda n: firsts[n].tobytes()):
        common = common_length(firsts[members[-1]], firsts[n]) if members else 0
        own_root = int(examples[n].shared[1:].min(initial=len(firsts[n]) + 1))
        if members and common >= root:
            members.append(n)
            root = min(root, own_root)
            continue
        if members:
            yield members, opening
        members = [n]
        opening = common
        root = own_root
    if members:
        yield members, opening


class _Block(NamedTuple):
    """Neighbouring documents of one example that are equal up to some depth."""

    text: bytes  # of their tokens up to there
    first: int  # among the documents of all the examples
    stop: int


def _merged(examples: Sequence[Example]) -> Order:
    """Examples soon part for good, so their documents are compared no deeper than that."""
    common = np.concatenate([example.shared for example in examples])
    if len(examples) == 1:
        return Order(np.arange(len(common)), common)
    depth = common_length(examples[0].tails, examples[1].tails) + _FIRST_MARGIN
    blocks = sorted(_blocks(examples, depth))
    while any(a.text == b.text and len(a.text) == _WIDTH * depth for a, b in pairwise(blocks)):
        depth *= 2
        blocks = sorted(_blocks(examples, depth))
    tokens = [np.frombuffer(block.text, np.int32) for block in blocks]
    common[[block.first for block in blocks]] = [0, *map(common_length, tokens, tokens[1:])]
    documents = np.concatenate([np.arange(block.first, block.stop) for block in blocks])
    return Order(documents, common[documents])


def _blocks(examples: Sequence[Example], depth: int) -> Iterator[_Block]:
    offset = 0
    for example in examples:
        edges = [*np.flatnonzero(example.shared < depth).tolist(), len(example.shared)]
        tail_lengths = example.lengths - example.shared
        starts = np.cumsum(tail_lengths) - tail_lengths
        text = b""
        for first, stop in pairwise(edges):
            shared = example.shared[first]
            tail = example.tails[starts[first] :][: min(tail_lengths[first], depth - shared)]
            text = text[: _WIDTH * shared] + tail.tobytes()
            yield _Block(text, offset + first, offset + stop)
        offset += len(example.shared)
