"""Moves routing biases towards an even load, once a step (Wang et al., arXiv 2408.15664)."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config.schema import Config
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.units import ModelSpec
from trainer.nn.routing import load_name


class Balancer:
    """`weights` are this rank's, and `replicas` the ranks that hold the same layers."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        weights: Mapping[str, Tensor],
        replicas: dist.ProcessGroup,
    ) -> None:
        self._rate = bias_rate(config, model)
        self._replicas = replicas
        names = routing_biases(model) if self._rate else {}
        self._biases = {name: weights[name] for name in names if name in weights}

    def step(self, sums: Mapping[str, Tensor]) -> None:
        """`sums` are those of the step's microbatches. Whole numbers add up alike on every mesh."""
        if not self._biases:
            return
        own = [sums[load_name(name)] for name in self._biases]
        loads = torch.cat(own)
        dist.all_reduce(loads, group=self._replicas)
        by_bias = loads.split([len(load) for load in own])
        for bias, load in zip(self._biases.values(), by_bias, strict=True):
            direction = torch.sign(load.sum() - len(load) * load)
            bias.add_(direction.view_as(bias), alpha=self._rate)
