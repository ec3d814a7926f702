"""Slow links, which a transfer occupies. Any other transfer only delays its consumer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

FAR_S = 1e-3  # with this much delay, a link's round trips count

Hop = tuple[int, int]  # the stage that sends, and the one that receives


@dataclass(frozen=True)
class SlowLink:
    """Between two stages. It carries one transfer at a time in each direction."""

    stages: tuple[int, int]  # the lower first
    # What each of them sends and receives through. Stages on one host may share a port.
    ports: tuple[int, int]
    busy_s: float  # for one transfer
    delay_s: float
    lead: int  # the further forwards that would hide the link, if memory allows

    @property
    def is_far(self) -> bool:
        return self.delay_s >= FAR_S

    @property
    def receives_ahead(self) -> int:
        """How many further receives are open on gloo: one for each microbatch that is under way."""
        return self.lead + 1


@dataclass(frozen=True)
class TransferTimes(Sequence[float]):
    """The time of a transfer at each chunk boundary, where it finds its link free."""

    times_s: tuple[float, ...]
    slow_links: tuple[SlowLink, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.times_s[index]

    def __len__(self) -> int:
        return len(self.times_s)


def transfer_times(times_s: Sequence[float], slow: Sequence[SlowLink]) -> Sequence[float]:
    return TransferTimes(tuple(times_s), tuple(slow)) if slow else tuple(times_s)


def slow_links(transfer_s: float | Sequence[float]) -> tuple[SlowLink, ...]:
    return transfer_s.slow_links if isinstance(transfer_s, TransferTimes) else ()


def by_hop(links: Sequence[SlowLink]) -> dict[Hop, SlowLink]:
    """Each link under both its directions."""
    return {(a, b): link for link in links for a, b in (link.stages, link.stages[::-1])}


def busiest_port_s(links: Sequence[SlowLink], placement: Sequence[int]) -> float:
    """For how long one microbatch occupies the busiest port, in either direction."""
    hops = by_hop(links)
    busy_s: dict[int, float] = defaultdict(float)
    for hop, crossings in Counter(pairwise(placement)).items():
        for port in hops[hop].ports if hop in hops else ():
            busy_s[port] += crossings * hops[hop].busy_s
    return max(busy_s.values(), default=0.0)


class Ports:
    """The queues of one simulated step. Transfers must come in the order of their sending."""

    def __init__(self, links: Sequence[SlowLink]) -> None:
        self.links = by_hop(links)
        self._sending_until_s: dict[int, float] = defaultdict(float)
        self._receiving_until_s: dict[int, float] = defaultdict(float)

    def start_s(self, hop: Hop, sent_s: float) -> float:
        """Return when a transfer gets its link, and occupy that."""
        if not (link := self.links.get(hop)):
            return sent_s
        source, target = link.ports if hop == link.stages else link.ports[::-1]
        start_s = max(sent_s, self._sending_until_s[source], self._receiving_until_s[target])
        self._sending_until_s[source] = self._receiving_until_s[target] = start_s + link.busy_s
        return start_s
