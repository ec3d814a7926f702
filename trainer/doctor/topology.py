"""The links and groups that a mesh uses, and which of them can be measured at the same time."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

from trainer.config.mesh import Mesh
from trainer.doctor.readings import Connection


def groups(mesh: Mesh, hosts: Sequence[str], experts: bool = False) -> list[Connection]:
    """The groups of each axis. Axes that join the same ranks share one, as they do in training."""
    # The replicas of the dense weights are the dp ranks, with the cp ranks where there are any.
    axes = {"tp": "tp", "cp": "cp", "replicas": "dp"}
    if experts:
        axes |= {"ep": "ep", "expert_replicas": "expert_replicas"}
    kinds: dict[tuple[int, ...], str] = {}
    for axis, kind in axes.items():
        for ranks in mesh.groups(axis):
            kinds.setdefault(tuple(ranks), kind)
    return [_connection(kind, ranks, hosts) for ranks, kind in kinds.items() if len(ranks) > 1]


def links(mesh: Mesh, hosts: Sequence[str], experts: bool = False) -> list[Connection]:
    """The neighbours in each pipeline's and each group's ring.

    Interleaved schedules and tied weights join the last stage to the first. A group's links show
    which part of a slow group is at fault.
    """
    rings = [("pp", ranks) for ranks in mesh.groups("pp")]
    rings += [(group.kind, group.ranks) for group in groups(mesh, hosts, experts)]
    axes = {
        (min(pair), max(pair)): axis
        for axis, ring in rings
        for pair in zip(ring, ring[1:] + ring[:1], strict=True)
        if pair[0] != pair[1]
    }
    return [_connection(axis, pair, hosts) for pair, axis in axes.items()]


def rounds(
    connections: Iterable[Connection], apart: Literal["ranks", "hosts"]
) -> list[list[Connection]]:
    """Sort connections into rounds, in which no two share a rank, or no two a host."""
    found: list[tuple[set[Hashable], list[Connection]]] = []
    for connection in connections:
        needed = set(getattr(connection, apart))
        free = next((each for each in found if needed.isdisjoint(each[0])), None)
        if free is None:
            found.append(free := (set(), []))
        free[0].update(needed)
        free[1].append(connection)
    return [members for _, members in found]


def _connection(axis: str, ranks: Sequence[int], hosts: Sequence[str]) -> Connection:
    return Connection(axis, list(ranks), [hosts[rank] for rank in ranks])
