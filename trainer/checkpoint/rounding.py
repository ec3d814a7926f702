"""The frozen base of a LoRA checkpoint with the values that its adapters were trained on."""

import json
import math
from dataclasses import replace

from torch import Tensor

from trainer.config.schema import LoraConfig
from trainer.models.native import native_spec
from trainer.models.parameters import NF4_BLOCK, ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.quantized import rounded
from trainer.nn.state import WeightSource


def rounded_names(lora: LoraConfig, model: ModelSpec) -> set[str]:
    """The parameters of `model` that a run with these LoRA settings holds in 4 bits."""
    if lora.quantize == "none":
        return set()
    if model.library:
        from trainer.backends.transformers.skeleton import skeleton
        from trainer.backends.transformers.structure import quantized_names

        return quantized_names(skeleton(json.loads(model.library.settings), "eager"))
    assert model.architecture
    lora = replace(lora, targets=None)  # they may not suit this model, and change no rounding
    params = native_spec(model.kind, model.architecture, lora, seq_len=1).params
    return {name for name, param in params.items() if param.quantized}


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
