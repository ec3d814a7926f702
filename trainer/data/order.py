"""Shuffles without a table. Resumed runs rely on these orders, so they must never change."""

_WORD = (1 << 64) - 1
_ROUNDS = 6


def _scramble(x: int) -> int:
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
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left = index >> half
        right = index & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_scramble(key ^ (right * _ROUNDS + turn)) & low)
        index = (left << half) | right
        if index < length:
            return index
