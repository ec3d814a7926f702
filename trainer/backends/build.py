"""Sets up the context in which a rank builds its units."""

from collections.abc import Collection
from typing import Literal

import torch

from trainer.backends.backend import backend_of
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.nn.step import StepContext
from trainer.nn.unit import DTYPES, RankContext
from trainer.parallel.exchange import Exchange
from trainer.parallel.tensor import TensorParallel
from trainer.parallel.world import World


def rank_context(
    config: Config,
    model: ModelSpec,
    units: Collection[int],
    tp: TensorParallel,
    device: torch.device,
    rank: int = 0,
    mesh: Mesh | None = None,
    world: World | None = None,
    compiled: bool = False,
) -> RankContext:
    """Its source gives fresh weights. The caller may replace that before any unit is built.

    Without a `world`, the exchanges along the mesh's cp and ep axes only give the right shapes.
    """

    def exchange(axis: Literal["cp", "ep"]) -> Exchange:
        if not mesh or mesh.axes[axis] == 1:
            return Exchange(tp.watch, axis)
        group = world.along(mesh, axis) if world else None
        return Exchange(tp.watch, axis, mesh.axes[axis], mesh.position(rank, axis), group)

    modules, source = backend_of(model).initialize(config, units)
    dtype = DTYPES[config.train.precision]
    step = StepContext(tp.watch, config.loss)
    by_name = {model.units[index].name: module for index, module in modules.items()}
    axes = (tp, exchange("cp"), exchange("ep"))
    seq_len = config.data.seq_len
    return RankContext(device, dtype, seq_len, *axes, step, rank, source, by_name, compiled)
