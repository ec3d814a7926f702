"""The plain twin of balancing by routing biases."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.parallel.world import World
from trainer.verify.oracle import Ranking


def mesh_biases(names: list[str], weights: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """On rank 0, the ranks' biases. A value whose copies differ in any bit is NaN."""
    own = {name: weights[name].to("cpu", copy=True) for name in names if name in weights}
    found: dict[str, Tensor] = {}
    for name, bias in (pair for each in world.gather(own) for pair in each.items()):
        found[name] = bias.where(bias == found.get(name, bias), math.nan)
    return found


def moved_bias(
    bias: Tensor, rate: float, layer: str, rankings: Mapping[tuple[str, int], Ranking]
) -> Tensor:
    """The load is that of the layer's last top-k among as many scores as the bias has values."""
    loads: dict[int, Tensor] = {}
    for (name, _), ranking in rankings.items():
        unit, _, number = name.rpartition(".")
        if unit == layer and len(ranking.load) == bias.numel():
            loads[int(number)] = loads.get(int(number), 0) + ranking.load
    if not loads:  # the step has no token to train
        return bias
    load = loads[max(loads)].double()
    return bias + rate * torch.sign(load.mean() - load).to(bias).view_as(bias)
