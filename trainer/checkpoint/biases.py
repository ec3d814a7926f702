"""Routing biases are frozen weights, until a run moves them and must therefore save them."""

import torch

from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.state import Fragment, State
from trainer.parallel.world import World


def moved_biases(config: Config, model: ModelSpec, resumed: Manifest | None) -> list[ParamSpec]:
    """Those that the run moves, or has moved before its rate was set to 0."""
    moves = bias_rate(config, model) > 0
    held = resumed.pieces if resumed else {}
    return [model.params[name] for name in routing_biases(model) if moves or name in held]


def bias_fragments(biases: list[ParamSpec], state: State, world: World) -> list[Fragment]:
    """Those that this rank writes, as the first of the ranks that hold them. All ranks call it."""
    if not biases:
        return []
    frozen = state.frozen()
    own = [bias for bias in biases if bias.name in frozen]
    held = world.all_gather([bias.name for bias in own])
    written = {name for names in held[: world.rank] for name in names}
    no_gradient = torch.empty(0)
    return [
        Fragment(bias, bias.shard(), 0, frozen[bias.name], no_gradient, primary=True)
        for bias in own
        if bias.name not in written
    ]
