"""Setting up the workshop in which a rank builds its units."""

from collections.abc import Collection

import torch

from trainer.config.schema import Config
from trainer.models.units import ModelSpec, Recompute
from trainer.nn.custom import users_units
from trainer.nn.unit import Workshop
from trainer.nn.weights import random_weights
from trainer.parallel.tensor import TensorParallel


def open_workshop(
    config: Config,
    model: ModelSpec,
    recompute: tuple[Recompute, ...],
    units: Collection[int],
    tp: TensorParallel,
    device: torch.device,
    rank: int = 0,
) -> Workshop:
    """With fresh weights, which the caller may replace before any unit is built."""
    if model.kind == "custom":
        modules, weights = users_units(config.model, config.train.seed, units)
    else:
        modules, weights = {}, random_weights(model, config.train.seed)
    return Workshop(config, model, recompute, weights, tp, device, rank, modules)
