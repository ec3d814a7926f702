"""Sets up the context in which a rank builds its units."""

from collections.abc import Collection

import torch

from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.nn.custom import users_units
from trainer.nn.step import StepContext
from trainer.nn.unit import DTYPES, RankContext
from trainer.nn.weights import random_weights
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel


def rank_context(
    config: Config,
    model: ModelSpec,
    units: Collection[int],
    tp: TensorParallel,
    device: torch.device,
    rank: int = 0,
) -> RankContext:
    """Its source gives fresh weights. The caller may replace that before any unit is built."""
    if model.kind == "custom":
        modules, source = users_units(config.model, config.train.seed, units)
    else:
        modules, source = {}, random_weights(model, config.train.seed)
    dtype, step = DTYPES[config.train.precision], StepContext(tp.watch)
    by_name = {model.units[index].name: module for index, module in modules.items()}
    return RankContext(device, dtype, config.data.seq_len, tp, step, rank, source, by_name)


def lone_context(dtype: torch.dtype, seq_len: int) -> RankContext:
    """The context of units that run on the CPU and outside any job, to be checked or traced."""
    watch = Stopwatch(device := torch.device("cpu"))
    return RankContext(device, dtype, seq_len, TensorParallel(watch), StepContext(watch))
