"""A chat's documents as text, before they are tokenized."""

from typing import NamedTuple

Span = tuple[int, int]  # of characters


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
    """Return the parts of the spans that lie in no hole."""
    for low, high in holes:
        pieces = (piece for s, e in spans for piece in ((s, min(e, low)), (max(s, high), e)))
        spans = [(start, end) for start, end in pieces if start < end]
    return spans
