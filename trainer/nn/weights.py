"""Initial weights that depend on the seed and the parameter's name, never on the layout."""

from dataclasses import replace

import torch
from torch import Tensor

from trainer.models.architecture import Architecture
from trainer.models.family import family_of
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.batch import seed_of
from trainer.nn.state import WeightSource


def cut_shard(whole: Tensor, shard: Shard) -> Tensor:
    return whole[shard.index(whole.shape)]


def random_weights(model: ModelSpec, seed: int) -> WeightSource:
    std = (model.architecture or Architecture).init_std
    scaled: tuple[str, ...] = ()
    padding = None
    if model.from_config and model.architecture:
        scaled = family_of(model.architecture.family).scaled_by_depth
        padding = model.architecture.padding_token

    def draw(param: ParamSpec, shard: Shard) -> Tensor:
        if param.is_expert:  # each has a seed of its own, so that a rank draws only its own
            one = replace(param, shape=param.shape[1:], split_dim=None, split_axis="tp")
            named = [replace(one, name=f"{one.name}.{n}") for n in range(shard.start, shard.stop)]
            return torch.stack([draw(each, each.shard()) for each in named])
        generator = torch.Generator().manual_seed(seed_of(seed, param.name))
        whole = torch.empty(param.shape)
        if param.init == "normal":
            whole.normal_(0, std, generator=generator)
            if param.name.endswith(scaled):
                whole /= (2 * model.layers) ** 0.5
            if param.name == "embedding.weight" and padding is not None:
                whole[padding] = 0
        elif param.init == "uniform":
            bound = param.shape[-1] ** -0.5
            whole.uniform_(-bound, bound, generator=generator)
        else:
            whole.fill_({"ones": 1, "zeros": 0}[param.init])
        return cut_shard(whole, shard)

    return draw
