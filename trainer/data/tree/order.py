"""Sorts a step's documents, which puts their prefix tree in depth-first order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.data.documents import Counts, Example, common_length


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


def _merged(examples: Sequence[Example]) -> Order:
    if len(examples) == 1:
        shared = examples[0].shared
        return Order(np.arange(len(shared)), shared.copy())
    texts = [text for example in examples for text in _texts(example)]
    order = sorted(range(len(texts)), key=texts.__getitem__)
    tokens = [np.frombuffer(texts[n], np.int32) for n in order]
    return Order(np.array(order), np.array([0, *map(common_length, tokens, tokens[1:])]))


def _texts(example: Example) -> Iterator[bytes]:
    """Yield the bytes of each document's tokens."""
    width = example.tails.itemsize
    text = b""
    start = 0
    for length, shared in zip(example.lengths.tolist(), example.shared.tolist(), strict=True):
        stop = start + length - shared
        text = b"".join([memoryview(text)[: width * shared], example.tails[start:stop].data])
        start = stop
        yield text
