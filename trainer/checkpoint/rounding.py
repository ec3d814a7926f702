"""The frozen base of a LoRA checkpoint with the values that its adapters were trained on."""

import math

from torch import Tensor

from trainer.models.parameters import NF4_BLOCK, ParamSpec, Shard
from trainer.nn.quantized import rounded
from trainer.nn.state import WeightSource


def with_rounding(weights: WeightSource, names: set[str]) -> WeightSource:
    """`weights`, in which the named parameters are rounded to 4 bits as whole tensors."""

    def read(param: ParamSpec, shard: Shard) -> Tensor:
        if param.name not in names:
            return weights(param, shard)
        has_whole_blocks = shard.dim == 0 and math.prod(param.shape[1:]) % NF4_BLOCK == 0
        if has_whole_blocks:
            return rounded(weights(param, shard))
        return rounded(weights(param, param.shard()))[shard.index(param.shape)]

    return read
