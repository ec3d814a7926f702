"""A job's nodes, and the links within and between them."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from typing import NamedTuple

from trainer.config.mesh import Mesh
from trainer.config.schema import Config, HardwareConfig
from trainer.schedule.links import FAR_S

GBIT = 1e9 / 8  # in bytes
# From this rate for each device on, a network is a data center's, and no plan is built around it.
FAST_BYTES_PER_S = {"cuda": 10e9, "cpu": 0.4e9}
_TELLING_BYTES = 2**23  # about a microbatch's, to weigh a rate against a delay
_FAR_SLOWER = 2


class Link(NamedTuple):
    """Between two nodes, in one direction."""

    bytes_per_s: float
    delay_s: float
    is_shared: bool  # whether a node's devices share that rate, or have it each


class Path(NamedTuple):
    """What the slowest transfer between two stages gets, while all their ranks send."""

    bytes_per_s: float
    delay_s: float
    nodes: tuple[int, int] | None = None  # of the lower stage and the higher; None within a node
    sharers: int = 0  # the transfers that share the nodes' link, or 0 if each has its own


@dataclass(frozen=True)
class Network:
    sizes: tuple[int, ...]  # the devices of each node. Any further nodes are like the last
    devices: int
    within_bytes_per_s: float
    usual: Link
    listed: tuple[tuple[int, int, Link], ...]  # the pairs of nodes that have another, lower first
    fast_bytes_per_s: float

    @classmethod
    def of(cls, hardware: HardwareConfig) -> "Network":
        """`hardware` must have all its rates."""
        given = vars(hardware)
        each = given["devices_per_node"]
        sizes = tuple(each) if isinstance(each, list) else (each,)
        efficiency = given["bandwidth_efficiency"]
        message_s = given["message_us"] / 1e6
        usual = Link(given["inter_node_gb_per_s"] * (efficiency * 1e9), message_s, False)
        if hardware.network_gbit_per_s:
            usual = Link(hardware.network_gbit_per_s * GBIT * efficiency, message_s, True)
        listed = {
            (int(min(a, b)), int(max(a, b))): Link(gbit * GBIT, max(message_s, ms / 1e3), True)
            for a, b, gbit, ms in hardware.links or ()
        }
        return cls(
            sizes,
            hardware.devices or sum(sizes),
            given["intra_node_gb_per_s"] * (efficiency * 1e9),
            usual,
            tuple((*pair, link) for pair, link in sorted(listed.items())),
            FAST_BYTES_PER_S[hardware.device or "cuda"],
        )

    @property
    def largest(self) -> int:
        """The most devices of one node."""
        return max(self.sizes)

    @property
    def common(self) -> int:
        """The largest group of neighbouring ranks that never lies in two nodes."""
        return math.gcd(*self.sizes)

    def node(self, rank: int) -> int:
        if len(self.sizes) == 1:
            return rank // self.sizes[0]
        ends = list(accumulate(self.sizes))
        if rank < ends[-1]:
            return bisect_right(ends, rank)
        return len(ends) + (rank - ends[-1]) // self.sizes[-1]

    def filled(self, devices: int) -> list[int]:
        """How many of so many devices each node holds."""
        sizes = chain(self.sizes, repeat(self.sizes[-1]))
        whole = [next(sizes) for _ in range(self.node(devices - 1))]
        return [*whole, devices - sum(whole)]

    def link(self, one: int, other: int) -> Link:
        pair = min(one, other), max(one, other)
        return next((link for a, b, link in self.listed if (a, b) == pair), self.usual)

    def device_bytes_per_s(self, link: Link) -> float:
        """What one device gets, while all those of its node send."""
        return link.bytes_per_s / (self.largest if link.is_shared else 1)

    def is_fast(self, link: Link) -> bool:
        return link.delay_s < FAR_S and self.device_bytes_per_s(link) >= self.fast_bytes_per_s

    @property
    def is_all_fast(self) -> bool:
        return all(map(self.is_fast, (self.usual, *(link for _, _, link in self.listed))))

    def slowest_within(self, span: int) -> Link | None:
        """The slowest link inside any group of `span` neighbouring ranks, if one leaves a node."""
        return _slowest_within(self, span)

    def path(self, mesh: Mesh, source: int, target: int) -> Path:
        low = min(source, target)
        high = max(source, target)
        first = self.node(mesh.rank(low))
        if first == (last := self.node(mesh.rank(high + 1) - 1)):
            return Path(self.within_bytes_per_s, self.usual.delay_s)
        if not (self.usual.is_shared or self.listed):
            return Path(self.usual.bytes_per_s, self.usual.delay_s, (first, last))
        return _slowest_path(self, mesh, low, high)

    def better_order(self) -> list[int]:
        """Return a turn of the nodes' ring that leaves its slowest link out, if that is far slower.

        A pipeline does not use the link from its last node to its first.
        """
        nodes = list(range(self.node(self.devices - 1) + 1))
        ring = [self.link(*pair) for pair in pairwise([*nodes, 0])]
        times_s = [link.delay_s + _TELLING_BYTES / link.bytes_per_s for link in ring]
        worst = times_s.index(max(times_s))
        if self.is_fast(ring[worst]) or times_s[worst] < _FAR_SLOWER * times_s[-1]:
            return []
        return nodes[worst + 1 :] + nodes[: worst + 1]

    def described_in(self, config: Config) -> Config:
        """Return the config with these nodes and links, where it lists none of its own."""
        hardware = config.hardware
        own = hardware.links or []
        pairs = [sorted(entry[:2]) for entry in own]
        links = [link_entry(a, b, link) for a, b, link in self.listed if [a, b] not in pairs]
        sizes = hardware.devices_per_node or list(self.sizes)
        hardware = replace(hardware, devices_per_node=sizes, links=[*links, *own] or None)
        return replace(config, hardware=hardware)


def link_entry(one: int, other: int, link: Link) -> list[float]:
    """The link as `hardware.links` has it."""
    figures = link.bytes_per_s / GBIT, link.delay_s * 1e3
    return [one, other, *(float(f"{figure:.3g}") for figure in figures)]


@lru_cache(maxsize=1024)
def _slowest_within(network: Network, span: int) -> Link | None:
    # On a fast network it matters little that a few small groups lie in two nodes.
    if network.is_all_fast and span <= min(network.sizes):
        return None
    ends = accumulate(network.filled(max(span, network.devices))[:-1])
    links = [network.link(node, node + 1) for node, end in enumerate(ends) if end % span]
    if not links:
        return None
    slowest = min(links, key=network.device_bytes_per_s)
    return slowest._replace(delay_s=max(link.delay_s for link in links))


@lru_cache(maxsize=4096)
def _slowest_path(network: Network, mesh: Mesh, low: int, high: int) -> Path:
    lower, higher = (map(network.node, mesh.stage_ranks(stage)) for stage in (low, high))
    pairs = [(a, b) for a, b in zip(lower, higher, strict=True) if a != b]
    leaving = Counter(a for a, _ in pairs)
    entering = Counter(b for _, b in pairs)
    paths = []
    for a, b in dict.fromkeys(pairs):
        link = network.link(a, b)
        sharers = max(leaving[a], entering[b]) * link.is_shared
        paths.append(Path(link.bytes_per_s / max(1, sharers), link.delay_s, (a, b), sharers))
    slowest = min(paths, key=lambda path: (path.bytes_per_s, -path.delay_s))
    return slowest._replace(delay_s=max(path.delay_s for path in paths))
