"""A Hugging Face config.json as checked values, with the defaults of `transformers`."""

import json
import math
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.files import config_file, read_json

CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}

# What transformers assumes where a file is silent.
_GATED = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
}
_QWEN = {
    **_GATED,
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_position_embeddings": 32_768,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        **_GATED,
        "vocab_size": 32_000,
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "gpt2": {
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "tie_word_embeddings": True,
    },
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def default_length(family: str) -> int:
    """The max_position_embeddings of a config.json that gives none."""
    return int(_DEFAULTS[family].get("max_position_embeddings", 0))


class Settings:
    """Typed access to a config.json, or to an object in it. A null counts as unset."""

    def __init__(self, shown: str, values: dict[str, Any]) -> None:
        self.shown = shown
        self.values = values

    def refusal(self, key: str, rule: str) -> InputError:
        value = json.dumps(self.values.get(key))
        value = value if len(value) < 100 else f"{value[:97]}..."
        return InputError(f"{self.shown} has {key}={value} in config.json. {rule}")

    def unsupported(self, key: str, what: str) -> InputError:
        return self.refusal(key, f"{what} Use another model, or write this one as model=custom.")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value != int(value):
            raise self.refusal(key, f"It must be a whole number, {least} or more.")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(key, "It must be a number above 0.")
        return float(value)

    def probability(self, key: str) -> float:
        value = self.get(key, 0.0)
        if type(value) not in (int, float) or not 0 <= value < 1:
            raise self.refusal(key, "It must be a number from 0 to below 1.")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.refusal(key, "It must be true or false.")
        return value

    def only(self, key: str, *allowed: Any) -> None:
        if self.get(key, allowed[0]) not in allowed:
            choices = " or ".join(map(json.dumps, allowed))
            raise self.unsupported(key, f"Stagewise computes only {key}={choices}.")


def read_settings(model: ModelConfig) -> Settings:
    found = Settings(f"model.pretrained={model.pretrained}", read_json(config_file(model)))
    family = found.get("model_type")
    if not isinstance(family, str) or family not in CLASSES:
        raise found.unsupported("model_type", f"Stagewise imports {', '.join(CLASSES)}.")
    values = {**_DEFAULTS[family], **found.values}
    if family == "gpt2":
        values |= {key: values[alias] for alias, key in _GPT2_ALIASES.items() if alias in values}
    return Settings(found.shown, values)
