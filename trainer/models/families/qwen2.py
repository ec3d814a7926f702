"""Qwen2: Llama with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.families.llama import NO_WINDOW, Llama
from trainer.models.settings import Settings


class Qwen2(Llama):
    model_class = "Qwen2ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_position_embeddings": 32_768,
    }

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        biases = self.read_biases(Settings("", {}))
        return replace(super().configured(given, model, seq_len), **biases)

    def read_biases(self, settings: Settings) -> dict[str, Any]:
        return {"qkv_bias": True}

    def read_window(self, settings: Settings) -> int | None:
        """The published models name a window, and switch it off."""
        windowed = settings.flag("use_sliding_window") and settings.get("sliding_window")
        if windowed and settings.get("layer_types") is None:
            first = settings.count("max_window_layers", 28, least=0)
            if first < settings.count("num_hidden_layers"):
                raise settings.unsupported("use_sliding_window", NO_WINDOW)
        settings.all_layers("layer_types", "full_attention", NO_WINDOW)
        return None


FAMILY = Qwen2()
