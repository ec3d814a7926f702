"""How unevenly a step's work fell on stages, microbatches and experts.

The metrics and the findings both take their figures from here.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

import numpy as np

from trainer.config.mesh import Mesh
from trainer.models.balancing import DEAD_SHARE
from trainer.schedule.records import RankStep, ReplicaLoad


def imbalance(busy_s: Sequence[float]) -> float:
    """Return how much longer the busiest stage works than the median of the others."""
    *others, busiest = sorted(busy_s)
    typical = median(others) if others else 0.0
    return busiest / typical - 1 if typical else 0.0


def microbatch_imbalance(loads: Iterable[ReplicaLoad]) -> float:
    """Return how much more the costliest microbatch of any replica costs than the mean one."""
    costs = [cost for load in loads for cost in load.microbatch_costs]
    return max(0.0, max(costs) / fmean(costs) - 1) if costs else 0.0


def expert_imbalance(ranks: Sequence[RankStep]) -> float:
    """Return how many more rows each layer's busiest rank got than the mean rank of its stage."""
    rows = [[sum(rank.expert_rows[layer]) for rank in ranks] for layer in ranks[0].expert_rows]
    mean = sum(map(fmean, rows))
    return sum(map(max, rows)) / mean - 1 if mean else 0.0


def expert_tokens(ranks: Iterable[RankStep], mesh: Mesh) -> dict[int, np.ndarray]:
    """Return each expert's tokens by layer, without padding, over one step or several."""
    rows: dict[int, np.ndarray] = {}
    for rank in ranks:
        for layer, own in rank.expert_rows.items():
            by_holder = rows.setdefault(layer, np.zeros((mesh.ep, len(own))))
            tokens = np.subtract(own, rank.expert_padding.get(layer, 0))
            by_holder[mesh.position(rank.rank, "ep")] += tokens
    return {layer: rows[layer].ravel() for layer in sorted(rows)}


def expert_load(tokens: Mapping[int, np.ndarray]) -> dict[int, list[float]]:
    """Return, by layer, each expert's tokens over the mean. Rounding revives no dead expert."""
    load = {}
    for layer, own in tokens.items():
        shares = own / (own.mean() or 1)
        load[layer] = np.where(shares < DEAD_SHARE, 0.0, shares.round(2)).tolist()
    return load
