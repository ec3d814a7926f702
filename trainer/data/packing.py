"""Packs whole chats into sequences, by their distinct tokens. A pair or a group is one alone."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.documents import Example
from trainer.data.limits import Limit
from trainer.data.order import order_key, permutation
from trainer.data.store import cache, entries
from trainer.data.store.trees import Extent, has_trees, read_example, read_extent, truncated
from trainer.data.stream import Row

_OPEN_SEQUENCES = 256


@dataclass
class PackingFacts:
    """What became of the chats. Up to `longest`, the counts are of those that are kept."""

    chats: int = 0
    documents: int = 0
    tokens: int = 0  # distinct within each chat, unless they lie in rows
    document_tokens: int = 0
    trained: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: int = 0  # for their length
    needed: int = 0  # the least limit under which nothing is lost
    uncut: int = 0  # the longest document before any limit


class _Member(NamedTuple):
    """A chat in a sequence, or one document of a chat in a row."""

    chat: int
    document: int
    size: int
    document_tokens: int


@dataclass(frozen=True)
class PackedChats:
    chats: cache.CacheEntry
    packing: cache.CacheEntry
    limit: Limit

    def __len__(self) -> int:
        return self.packing.arrays["edges"].length - 1

    @cached_property
    def facts(self) -> PackingFacts:
        return PackingFacts(**self.packing.facts)

    @property
    def longest_document(self) -> int:
        return self.facts.longest

    def sizes(self, shared: bool) -> NDArray[np.int64]:
        return self.packing.arrays["sizes" if shared else "document_tokens"].read(0, len(self))

    def examples(self, index: int) -> list[Example]:
        arrays = self.packing.arrays
        first, end = arrays["edges"].read(index, index + 2).tolist()
        chats = arrays["chats"].read(first, end).tolist()
        examples = [_within(read_example(self.chats, chat), self.limit) for chat in chats]
        if "documents" not in arrays:
            return examples
        chosen = zip(examples, arrays["documents"].read(first, end).tolist(), strict=True)
        return [Example.of([example.documents()[number]]) for example, number in chosen]

    def row(self, index: int) -> Row:
        documents = [each for example in self.examples(index) for each in example.documents()]
        tokens = np.concatenate([document.tokens for document in documents], dtype=np.int64)
        starts = np.zeros(len(tokens), bool)
        starts[np.cumsum([0, *(len(document.tokens) for document in documents[:-1])])] = True
        return Row(tokens, np.concatenate([document.trained for document in documents]), starts)

    def row_of(self, chat: int) -> int:
        """Return the sequence that holds a chat. They must be in the order of the files."""
        chats = self.packing.arrays["chats"]
        edges = self.packing.arrays["edges"]
        at = bisect_left(range(chats.length), chat, key=chats.__getitem__)
        return bisect_right(range(len(self)), at, key=edges.__getitem__) - 1


def prompt_keys(entry: cache.CacheEntry) -> NDArray[np.int64] | None:
    """Return a digest of the prompt of each pair or group, or None for other examples."""
    stored = entry.arrays.get("prompts")
    return None if stored is None else stored.read(0, stored.length)


def held_out_count(entry: cache.CacheEntry, fraction: float) -> int:
    """Return how many examples `fraction` holds out. Those with one prompt stay together."""
    count = entry.arrays["starts"].length
    held = max(1, round(count * fraction)) if fraction else 0
    if not held or (prompts := prompt_keys(entry)) is None:
        return held
    last = np.partition(prompts, held - 1)[held - 1]
    ends = (int(np.sum(prompts <= last)), int(np.sum(prompts < last)))
    return min((end for end in ends if 0 < end < count), key=lambda n: abs(n - held), default=count)


def pack(
    chats: cache.CacheEntry,
    seq_len: int,
    limit: Limit,
    in_order: bool,
    share: tuple[int, int] | None = None,
) -> PackedChats:
    """Pack all chats, or the range `share` of one fixed shuffle, so that shares never overlap.

    Pairs and groups are shuffled by their prompts' digests, so a prompt lies in only one share.
    """
    count = chats.arrays["starts"].length
    low, high = share or (0, count)

    def build(writer: cache.Writer) -> dict[str, Any]:
        facts = PackingFacts()
        prompts = prompt_keys(chats)
        order: NDArray[Any] = (
            permutation(count, order_key()) if prompts is None else prompts.argsort(kind="stable")
        )[low:high]
        if in_order or prompts is not None:
            order.sort()
        members = _members(chats, map(int, order), limit, facts)
        sequences: Iterator[list[_Member]] = ([member] for member in members)
        if prompts is None:
            sequences = _best_fit(members, seq_len + 1, 1 if in_order else _OPEN_SEQUENCES)
        edges = [0]
        writer.append("edges", edges, "<i8")
        while some := list(islice(sequences, 4096)):
            edges = list(accumulate(map(len, some), initial=edges[-1]))
            writer.append("edges", edges[1:], "<i8")
            numbers, documents, sizes, totals = np.array([m for each in some for m in each]).T
            writer.append("chats", numbers, "<i8")
            if limit.in_rows and has_trees(chats):
                writer.append("documents", documents, "<i8")
            firsts = np.array(edges[:-1]) - edges[0]
            writer.append("sizes", np.add.reduceat(sizes, firsts), "<i8")
            writer.append("document_tokens", np.add.reduceat(totals, firsts), "<i8")
        return asdict(facts)

    key = entries.packing_key(chats.digest, seq_len, limit, in_order, low, high)
    return PackedChats(chats, cache.cached(key, build), limit)


def _within(example: Example, limit: Limit) -> Example:
    return example if limit.positions is None else truncated(example, limit.positions + 1)


def _members(
    chats: cache.CacheEntry, order: Iterable[int], limit: Limit, facts: PackingFacts
) -> Iterator[_Member]:
    """Yield what is kept of each chat, and count it in `facts`."""
    for chat in order:
        extent = read_extent(chats, chat)
        if not extent.trained:  # nothing predicts a first token
            continue
        facts.needed = max(facts.needed, extent.needed)
        facts.uncut = max(facts.uncut, *extent.lengths)
        loses_targets = limit.positions is not None and extent.needed > limit.positions
        if limit.positions is not None and max(extent.lengths) > limit.positions + 1:
            extent = Extent.of(_within(read_example(chats, chat), limit))
        if not extent.size or (loses_targets and not limit.truncates):
            facts.dropped += 1
            continue
        lengths = extent.lengths
        facts.chats += 1
        facts.documents += len(lengths)
        facts.tokens += sum(lengths) if limit.in_rows else extent.size
        facts.document_tokens += sum(lengths)
        facts.trained += extent.trained
        facts.longest = max(facts.longest, *lengths)
        facts.truncated += loses_targets
        if limit.in_rows:
            # In turn order, so that even without a mask no answer is seen before it is trained.
            yield from (_Member(chat, n, length, length) for n, length in enumerate(lengths))
        else:
            yield _Member(chat, 0, extent.size, sum(lengths))


def _best_fit(members: Iterable[_Member], width: int, most_open: int) -> Iterator[list[_Member]]:
    """Each goes into the fullest open sequence that has room, and a longer one fills a new one.

    One open sequence keeps their order.
    """
    sequences: list[tuple[int, list[_Member]]] = []  # by the room that is left
    for member in members:
        size = min(member.size, width)
        at = bisect_left(sequences, size, key=lambda sequence: sequence[0])
        if at == len(sequences) == most_open:
            yield sequences.pop(0)[1]
        room, packed = sequences.pop(at) if at < len(sequences) else (width, [])
        packed.append(member)
        insort(sequences, (room - size, packed))
    yield from (packed for _, packed in sequences)
