"""Shuffles without a table. Resumed runs rely on these orders, so they must never change."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_WORD = (1 << 64) - 1
_ROUNDS = 6


_Words = TypeVar("_Words", int, NDArray[Any])  # arrays are of uint64


def _scramble(x: _Words) -> _Words:
    """One step of the SplitMix64 generator."""
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _WORD
    return x ^ (x >> 31)


def order_key(*numbers: int) -> int:
    key = 0
    for number in numbers:
        key = _scramble(key ^ _scramble(number))
    return key


def shuffled(index: int, length: int, key: int) -> int:
    """Return entry `index` of the permutation of `range(length)` that `key` selects.

    A Feistel network permutes the next power of four; what lands beyond `length` goes round again.
    """
    while True:
        index = _feistel(index, length, key)
        if index < length:
            return index


def permutation(length: int, key: int) -> NDArray[np.uint64]:
    """Return all the entries that `shuffled` gives one by one."""
    entries = _feistel(np.arange(length, dtype=np.uint64), length, key)
    beyond = np.flatnonzero(entries >= length)
    while len(beyond):
        entries[beyond] = _feistel(entries[beyond], length, key)
        beyond = beyond[entries[beyond] >= length]
    return entries


def _feistel(index: _Words, length: int, key: int) -> _Words:
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    left = index >> half
    right = index & low
    for turn in range(_ROUNDS):
        left, right = right, left ^ (_scramble(key ^ (right * _ROUNDS + turn)) & low)
    return (left << half) | right
