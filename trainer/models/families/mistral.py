"""Mistral: Llama without biases, whose attention may have a sliding window."""

from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.blocks.attention import AttentionBlock
from trainer.models.blocks.residual import ResidualStream
from trainer.models.families.llama import Llama
from trainer.models.settings import Settings


class Mistral(Llama):
    model_class = "MistralForCausalLM"
    defaults = Llama.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 131_072,
    }

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        architecture = super().configured(given, model, seq_len)
        return replace(architecture, sliding_window=model.sliding_window)

    def read_biases(self, settings: Settings) -> dict[str, Any]:
        return {}

    def read_window(self, settings: Settings) -> int | None:
        """A null means no window. With `layer_types`, transformers loads another family."""
        window = settings.get("sliding_window") and settings.count("sliding_window")
        kind = "sliding_attention" if window else "full_attention"
        settings.all_layers("layer_types", kind, "Stagewise gives all layers the same window.")
        return window or None

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        window = {"sliding_window": architecture.sliding_window}
        return super().write(architecture, seq_len) | window

    def attention(self, architecture: Architecture, stream: ResidualStream) -> AttentionBlock:
        return replace(super().attention(architecture, stream), window=architecture.sliding_window)


FAMILY = Mistral()
