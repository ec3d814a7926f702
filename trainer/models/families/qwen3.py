"""Qwen3: Qwen2 with a norm on each query and key, in place of the biases."""

from dataclasses import replace
from typing import Any

from trainer.models.architecture import Architecture
from trainer.models.blocks.attention import AttentionBlock
from trainer.models.blocks.residual import ResidualStream
from trainer.models.families.qwen2 import Qwen2
from trainer.models.settings import Settings


class Qwen3(Qwen2):
    model_class = "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}

    def read_biases(self, settings: Settings) -> dict[str, Any]:
        return dict.fromkeys(("qkv_bias", "out_bias"), settings.flag("attention_bias"))

    def attention(self, architecture: Architecture, stream: ResidualStream) -> AttentionBlock:
        return replace(super().attention(architecture, stream), qk_norm=True)


FAMILY = Qwen3()
