"""Routing biases are frozen weights, until a run moves them and must therefore save them."""

import torch

from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.state import Fragment, State
from trainer.parallel.world import World


def moved_biases(config: Config, model: ModelSpec, start: Manifest | None) -> list[ParamSpec]:
    """Those that the run moves, or that may have moved before the checkpoint `start`.

    An export would take any others from the published model. Under LoRA they belong to the base.
    """
    if config.lora.rank:
        return []
    held = start.pieces if start else {}
    has_trained_base = start and start.base and start.base.checkpoints
    needs_all = bias_rate(config, model) or has_trained_base
    return [model.params[name] for name in routing_biases(model) if needs_all or name in held]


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
