"""Tokenizes rendered chats, so that each turn follows exactly the tokens of its prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.chat.text import (
    CHARACTER_LIMIT,
    RenderedChat,
    Span,
    TextDocument,
    common_prefix,
    shifted,
)
from trainer.data.documents import Document
from trainer.data.tokenizer import Tokenizer
from trainer.errors import InputError

# No vocabulary merges this noncharacter with what follows it.
_SEPARATOR = "\ufdd0"


class _Tokenized(NamedTuple):
    text: str
    ids: NDArray[Any]
    starts: NDArray[Any]  # each token's first character
    ends: NDArray[Any]


def encode_chats(
    chats: Sequence[RenderedChat], tokenizer: Tokenizer, eos_id: int | None
) -> list[list[Document]]:
    """Return each chat's documents. What a chat's documents have in common is tokenized once."""
    # Sorted, a text shares the most with the one before it.
    texts = [sorted({document.text for document in chat.documents}) for chat in chats]
    cuts = [[0, *(_cut(tokenizer, *pair) for pair in pairwise(own))] for own in texts]
    tails = [
        text[cut:]
        for own_texts, own_cuts in zip(texts, cuts, strict=True)
        for text, cut in zip(own_texts, own_cuts, strict=True)
    ]
    encoded = tokenizer.encode(tails, offsets=True)
    results = []
    for chat, own_texts, own_cuts in zip(chats, texts, cuts, strict=True):
        by_text = {}
        previous = None
        for text, cut in zip(own_texts, own_cuts, strict=True):
            previous = by_text[text] = _joined(tokenizer, previous, text, cut, *next(encoded))
        documents = [
            document
            for one in chat.documents
            for document in _documents(tokenizer, one, by_text[one.text])
        ]
        if chat.is_bare:
            documents = [framed(one, tokenizer.opening, eos_id) for one in documents]
        results.append(documents)
    return results


def _cut(tokenizer: Tokenizer, known: str, text: str) -> int:
    return tokenizer.last_break(text, common_prefix(known, text))


def _joined(
    tokenizer: Tokenizer, known: _Tokenized | None, text: str, cut: int, ids: Any, offsets: Any
) -> _Tokenized:
    """Return the tokens of `text`: those of `known` up to `cut`, and then the given ones."""
    if known is None or cut == 0:
        return _Tokenized(text, ids, offsets[:, 0], offsets[:, 1])
    kept = int(known.ends.searchsorted(cut, "right"))
    if known.ids[kept] != ids[0] or not tokenizer.is_break(int(ids[0])):
        return _joined(tokenizer, None, text, 0, *next(tokenizer.encode([text], offsets=True)))
    return _Tokenized(
        text,
        np.concatenate([known.ids[:kept], ids]),
        np.concatenate([known.starts[:kept], offsets[:, 0] + cut]),
        np.concatenate([known.ends[:kept], offsets[:, 1] + cut]),
    )


def _mask(tokens: _Tokenized, spans: list[Span]) -> NDArray[np.bool_]:
    """Return which tokens overlap a span."""
    mask = np.zeros(len(tokens.ids), bool)
    for start, end in spans:
        mask[bisect_right(tokens.ends.data, start) : bisect_left(tokens.starts.data, end)] = True
    return mask


def _documents(tokenizer: Tokenizer, document: TextDocument, tokens: _Tokenized) -> list[Document]:
    """Return the document, and one more for each turn whose prompt has other tokens alone."""
    mask = _mask(tokens, document.trained)
    apart = []
    characters = 0
    for start, end in document.turns:
        first = bisect_right(tokens.ends.data, start)
        if not 0 < first < len(tokens.ids):
            continue
        is_clean = tokens.starts[first] >= start
        # How a run of spaces is split depends on what follows it.
        if is_clean and not tokens.text[max(tokens.starts[first - 1] - 1, 0) : start].isspace():
            continue
        prompt = _prefix(tokenizer, tokens, start)
        if is_clean and np.array_equal(prompt, tokens.ids[:first]):
            continue
        if (characters := characters + end) > CHARACTER_LIMIT:
            raise InputError(
                f"The {len(document.turns):,} turns of a chat, each with its prompt, pass the "
                f"limit of {CHARACTER_LIMIT:,} characters. Split it, or set data.turns=joined."
            )
        said = _continuation(tokenizer, tokens.text[start:end])
        own = _mask(said, shifted([s for s in document.trained if start <= s[0] < end], -start))
        trained = np.concatenate([np.zeros(len(prompt), bool), own])
        apart.append(Document(np.concatenate([prompt, said.ids]), trained))
        mask[first : tokens.starts.searchsorted(end)] = False
    if not apart:
        return [Document(tokens.ids, mask)]
    if not mask.any():
        return apart
    length = np.flatnonzero(mask)[-1] + 1
    return sorted([*apart, Document(tokens.ids[:length], mask[:length])], key=lambda d: len(d[0]))


def _prefix(tokenizer: Tokenizer, tokens: _Tokenized, length: int) -> NDArray[Any]:
    """Return the ids that the text's first characters have when nothing follows them."""
    text = tokens.text[:length]
    cut = tokenizer.last_break(text, length)
    tail = next(tokenizer.encode([text[cut:]], offsets=True))
    return _joined(tokenizer, tokens, text, cut, *tail).ids


def _continuation(tokenizer: Tokenizer, text: str) -> _Tokenized:
    """Tokenize text that follows other tokens, so with no space put before it."""
    lead = _SEPARATOR if tokenizer.starts_with_space else ""
    tokens = _joined(tokenizer, None, text, 0, *next(tokenizer.encode([lead + text], offsets=True)))
    own = tokens.ends > len(lead)
    starts = tokens.starts[own] - len(lead)
    return _Tokenized(text, tokens.ids[own], starts, tokens.ends[own] - len(lead))


def framed(document: Document, opening: list[int], eos_id: int | None) -> Document:
    """Add the start and end tokens that the text lacks."""
    ids = document.tokens
    before = [] if ids[: len(opening)].tolist() == opening else opening
    after = [] if eos_id is None or ids[-1:].tolist() == [eos_id] else [eos_id]
    return Document(
        np.concatenate([np.array(before, np.uint32), ids, np.array(after, np.uint32)]),
        np.concatenate([np.zeros(len(before), bool), document.trained, np.ones(len(after), bool)]),
    )
