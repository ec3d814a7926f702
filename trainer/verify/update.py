"""Compares Muon's update on the mesh with a plain one, which the SGD steps of `verify` cannot do.

Both sides get the same random gradients. Muon and AdamW would magnify the rounding of real ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from trainer.config.schema import Config, OptimConfig
from trainer.engine.engine import Engine
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import Fragment
from trainer.nn.unit import DTYPES
from trainer.nn.weights import random_weights
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.verify.comparison import Check, norm
from trainer.verify.muon import muon_update

_DIVISORS = (1.0, 4.0)  # one for each step. Unequal ones show whether the momentum heeds them
_LR = 1.0
# The iteration multiplies small singular values, and their rounding errors, by up to 485.
_FP32_TOLERANCE = 1e-4


def muon_checks(
    config: Config,
    model: ModelSpec,
    layout: Layout,
    world: World,
    whole_weights: Callable[[list[Fragment]], dict[str, Tensor]],
) -> list[Check]:
    """The check that comes nearest to its tolerance, on rank 0. The weights start at zero."""
    store = Engine(config, model, layout, world, weights=None).store
    for step, divisor in enumerate(_DIVISORS):
        for part in store.fragments():
            values = _gradient(model, part.param, part.shard, step).flatten()
            part.gradient.copy_(values[part.offset : part.offset + len(part.gradient)])
        store.step(_LR, divisor)
    ours = whole_weights(store.fragments())
    del store
    if world.rank:
        world.doing("waiting for rank 0's plain update")
        return []
    return [max(_compared(config, model, ours, world), key=lambda check: check.share)]


def _gradient(model: ModelSpec, param: ParamSpec, shard: Shard, step: int) -> Tensor:
    return random_weights(model, step)(replace(param, init="normal"), shard)


def _compared(
    config: Config, model: ModelSpec, ours: dict[str, Tensor], world: World
) -> Iterator[Check]:
    dtype = DTYPES[config.train.precision]
    for name, weight in ours.items():
        world.doing(f"updating {name} in one plain process")
        param = model.params[name]
        gradients = [
            _gradient(model, param, param.shard(), step).to(world.device) / divisor
            for step, divisor in enumerate(_DIVISORS)
        ]
        exact = _plain_weight(config.optim, param, gradients, torch.float32)
        tolerance = _FP32_TOLERANCE * norm(exact)
        if dtype != torch.float32:
            tolerance += 2 * norm(_plain_weight(config.optim, param, gradients, dtype) - exact)
        yield Check(len(_DIVISORS), "muon", name, norm(weight - exact), tolerance)


def _plain_weight(
    optim: OptimConfig, param: ParamSpec, gradients: list[Tensor], dtype: torch.dtype
) -> Tensor:
    weight = torch.zeros_like(gradients[0])
    decay = optim.weight_decay * param.decays
    if maps := param.matrices:
        average = torch.zeros_like(weight)
        for gradient in gradients:
            average = optim.momentum * average + (1 - optim.momentum) * gradient
            direction = optim.momentum * average + (1 - optim.momentum) * gradient
            update = muon_update(direction, maps.sizes, maps.dim, dtype)
            weight = weight - _LR * (decay * weight + update)
    else:
        adamw = torch.optim.AdamW([weight], _LR, (optim.betas[0], optim.betas[1]), optim.eps, decay)
        for gradient in gradients:
            weight.grad = gradient
            adamw.step()
    return weight.cpu()
