"""A chat's documents as text, before they are tokenized."""

from typing import NamedTuple

Span = tuple[int, int]  # of characters

CHARACTER_LIMIT = 1 << 26  # in all documents of a chat


class TextDocument(NamedTuple):
    text: str
    trained: list[Span]
    turns: list[Span]  # what the model generates, each after all the text before it as its prompt


class RenderedChat(NamedTuple):
    documents: list[TextDocument]
    is_bare: bool = False  # No template wrote it, so it needs the start and end tokens.

    @property
    def characters(self) -> int:
        return sum(len(document.text) for document in self.documents)


def common_prefix(first: str, second: str) -> int:
    """Return how many characters both start with."""
    if second.startswith(first):
        return len(first)
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def shifted(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Return the parts of the spans, which are in order, that lie in no hole."""
    waiting = sorted(holes, reverse=True)
    kept = []
    for start, end in spans:
        while waiting and waiting[-1][0] < end:
            low, high = waiting[-1]
            kept.append((start, low))
            start = max(start, high)
            if high > end:
                break
            waiting.pop()
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]
