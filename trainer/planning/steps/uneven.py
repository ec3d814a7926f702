"""What microbatches of unequal size add to a step."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.schedule import registry
from trainer.schedule.actions import Lead
from trainer.schedule.graph import Graph, delays_s
from trainer.schedule.trunks import backward_order


def uneven_span_s(
    graph: Graph,
    times_s: Sequence[Sequence[Sequence[float]]] | NDArray[np.float64],
    transfer_s: Sequence[float],
    later: Callable[[Any, Any], Any] = max,
) -> Any:
    """Simulate a pipeline, given the F, I and W of each chunk and microbatch.

    With `np.maximum` as `later`, each time may be an array, for many pipelines at once.
    """
    placement = graph.schedule.placement
    delays = delays_s(placement, transfer_s)
    free: list[Any] = [0.0] * graph.schedule.stages
    made: dict[tuple[bool, int, int], Any] = {}
    for kind, chunk, n in graph.actions:
        f, i, w = times_s[chunk][n]
        stage = placement[chunk]
        forward = kind == "F"
        source = chunk - 1 if forward else chunk + 1
        start = free[stage]
        if kind != "W" and 0 <= source < len(placement):
            start = later(start, made[forward, source, n] + delays[min(chunk, source)])
        free[stage] = start + (f if forward else i if kind == "I" else w if kind == "W" else i + w)
        if kind != "W":
            made[forward, chunk, n] = free[stage]
    return reduce(later, free)


def by_pass(sizes: NDArray[np.float64], parents: Sequence[Sequence[int]]) -> NDArray[np.float64]:
    """Return a step's sizes as its F, I and W meet them, since backwards run in post-order.

    `sizes` are (sizes, replicas, microbatches). `parents` has each replica's, or is empty.
    """
    backwards = sizes.copy()
    for replica, own in enumerate(parents):
        backwards[:, replica] = sizes[:, replica, backward_order(own, len(own))]
    return np.stack([sizes, backwards, backwards])


def mean_span_s(
    graph: Graph,
    times_s: NDArray[np.float64],
    slopes_s: NDArray[np.float64],
    transfer_s: Sequence[float],
    steps: Sequence[NDArray[np.float64]],
) -> float:
    """Simulate steps, each of which ends with its slowest replica.

    `times_s` has each chunk's F, I and W for the typical microbatch, and `slopes_s` what twice its
    tokens, pairs or targets would add to them. A step has those three sizes over the typical ones,
    as `by_pass` gives them.
    """
    schedule = graph.schedule
    spans_s = []
    for count, group in groupby(sorted(steps, key=np.shape), key=lambda step: step.shape[-1]):
        own = graph
        if count != schedule.microbatches:
            own = _plain_graph(
                schedule.name, schedule.stages, count, schedule.chunks, schedule.lead
            )
        added_s = np.einsum("cpk,spkrm->cmpsr", slopes_s, np.array(list(group)) - 1)
        uneven_s = np.maximum(0.0, times_s[:, None, :, None, None] + added_s)
        if uneven_s.shape[-2:] == (1, 1):  # one pipeline is ten times quicker without arrays
            spans_s.append(uneven_span_s(own, uneven_s[..., 0, 0].tolist(), transfer_s))
        else:
            spans_s += uneven_span_s(own, uneven_s, transfer_s, np.maximum).max(axis=1).tolist()
    return float(np.mean(spans_s))


@lru_cache(maxsize=32)
def _plain_graph(name: str, stages: int, microbatches: int, chunks: int, lead: Lead) -> Graph:
    return Graph(registry.build(name, stages, microbatches, chunks, lead=lead))
