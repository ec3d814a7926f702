"""Packs whole chats into rows of a fixed length."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np

from trainer.data.order import order_key, shuffled
from trainer.data.store import cache, entries
from trainer.data.stream import Row

_OPEN_ROWS = 256


@dataclass(frozen=True)
class PackedChats:
    chats: cache.CacheEntry
    packing: cache.CacheEntry

    def __len__(self) -> int:
        return self.packing.arrays["edges"].length - 1

    def fill(self, index: int, row: Row) -> None:
        first, end = self.packing.arrays["edges"].read(index, index + 2).tolist()
        at = 0
        for chat in self.packing.arrays["chats"].read(first, end).tolist():
            low, high = _extent(self.chats, chat)
            size = min(high - low, len(row.tokens))
            row.tokens[at : at + size] = self.chats.arrays["tokens"].read(low, low + size)
            row.trained[at + 1 : at + size] = self.chats.arrays["trained"].read(low + 1, low + size)
            row.starts[at] = True
            at += size

    def row_of(self, chat: int) -> int:
        """Return the row that holds a chat. The rows must be in the order of the files."""
        chats = self.packing.arrays["chats"]
        edges = self.packing.arrays["edges"]
        at = bisect_left(range(chats.length), chat, key=chats.__getitem__)
        return bisect_right(range(len(self)), at, key=edges.__getitem__) - 1


def pack(
    chats: cache.CacheEntry, seq_len: int, in_order: bool, share: tuple[int, int] | None = None
) -> PackedChats:
    """Pack all chats, or the range `share` of one fixed shuffle, so that shares never overlap."""
    count = chats.arrays["starts"].length
    width = seq_len + 1
    low, high = share or (0, count)

    def build(writer: cache.Writer) -> dict[str, Any]:
        facts = dict.fromkeys(("chats", "tokens", "trained", "truncated", "dropped"), 0)

        def sizes(order: Iterable[int]) -> Iterator[tuple[int, int]]:
            for chat in order:
                first, end = _extent(chats, chat)
                size = min(end - first, width)
                trained = chats.arrays["trained"].read(first, end)
                if labels := int(np.count_nonzero(trained[1:size])):
                    facts["chats"] += 1
                    facts["tokens"] += size
                    facts["trained"] += labels
                    facts["truncated"] += bool(np.count_nonzero(trained[size:]))
                    yield chat, size
                else:
                    facts["dropped"] += 1

        order = (shuffled(n, count, order_key()) for n in range(low, high))
        if in_order:
            rows = _best_fit(sizes(sorted(order) if share else range(count)), width, 1)
        else:
            rows = _best_fit(sizes(order), width, _OPEN_ROWS)
        edges = [0]
        writer.append("edges", edges, "<i8")
        while some := list(islice(rows, 4096)):
            edges = list(accumulate(map(len, some), initial=edges[-1]))
            writer.append("edges", edges[1:], "<i8")
            writer.append("chats", [chat for row in some for chat in row], "<i8")
        return facts

    key = entries.packing_key(chats.digest, seq_len, in_order, low, high)
    return PackedChats(chats, cache.cached(key, build))


def _extent(chats: cache.CacheEntry, chat: int) -> tuple[int, int]:
    first, *following = chats.arrays["starts"].read(chat, chat + 2).tolist()
    return first, following[0] if following else chats.arrays["tokens"].length


def _best_fit(sizes: Iterable[tuple[int, int]], width: int, most_open: int) -> Iterator[list[int]]:
    """Each chat goes into the fullest open row that has room. One open row keeps their order."""
    rows: list[tuple[int, list[int]]] = []  # by the room that is left
    for chat, size in sizes:
        at = bisect_left(rows, size, key=lambda row: row[0])
        if at == len(rows) == most_open:
            yield rows.pop(0)[1]
        room, members = rows.pop(at) if at < len(rows) else (width, [])
        members.append(chat)
        insort(rows, (room - size, members))
    yield from (members for _, members in rows)
