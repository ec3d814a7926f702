"""A Hugging Face config.json as checked values, with the defaults of `transformers`."""

import json
import math
from typing import Any

from trainer.errors import InputError
from trainer.models.architecture import Architecture, RopeScaling

_MOST_LAYERS = 10_000
_MOST_EXPERTS = 4096
ROUTER_WEIGHT = "router_aux_loss_coef"
ROUTER_SWITCH = "output_router_logits"
# transformers ignores ROUTER_WEIGHT while ROUTER_SWITCH is off, so that value may be anything:
# gpt-oss has 0.9. Such a model gets the weight that TRL gives it.
DEFAULT_ROUTER_WEIGHT = 0.001


class NotNative(InputError):
    """A model that may be sound, but that no native family computes exactly."""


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
        return NotNative(str(self.refusal(key, f"{what} Use model.backend=transformers.")))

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
            raise self.unsupported(key, f"The native family computes only {key}={choices}.")

    def layers(self, key: str) -> int:
        if self.count(key) > _MOST_LAYERS:
            raise self.refusal(key, f"The limit is {_MOST_LAYERS:,} layers.")
        return self.count(key)

    def all_layers(self, key: str, kind: str, otherwise: str) -> None:
        """Refuse a list of the layers' kinds that holds any other kind."""
        kinds = self.get(key, [])
        if not isinstance(kinds, list) or any(each != kind for each in kinds):
            raise self.unsupported(key, otherwise)


def read_experts(settings: Settings, width_key: str) -> dict[str, Any]:
    """The fields of an Architecture that every mixture of experts has."""
    experts = settings.count("num_local_experts")
    chosen = settings.count("num_experts_per_tok")
    if experts > _MOST_EXPERTS:
        raise settings.refusal("num_local_experts", f"The limit is {_MOST_EXPERTS:,} experts.")
    if chosen > experts:
        raise settings.refusal("num_experts_per_tok", f"The model has only {experts} experts.")
    weight = DEFAULT_ROUTER_WEIGHT
    if settings.flag(ROUTER_SWITCH):
        weight = settings.get(ROUTER_WEIGHT, 0) and settings.number(ROUTER_WEIGHT)
    sizes = {"experts": experts, "experts_per_token": chosen}
    return sizes | {"expert_mlp": settings.count(width_key), "router_loss": float(weight)}


def write_experts(architecture: Architecture, width_key: str) -> dict[str, Any]:
    return {
        "num_experts_per_tok": architecture.experts_per_token,
        ROUTER_WEIGHT: architecture.router_loss,
        width_key: architecture.expert_mlp,
    }


def read_rope(settings: Settings) -> tuple[float, RopeScaling | None]:
    """RoPE's base and scaling, in each of the spellings that transformers has used."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.get(key, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise settings.unsupported(
            key, "The native families compute one kind of RoPE for all layers."
        )
    outer = {name: settings.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = Settings(settings.shown, {**outer, "rope_type": given.get("type"), **given})
    rope.only("rope_type", "default", "linear", "llama3", "yarn")
    rope.only("partial_rotary_factor", 1.0)
    settings.only("rope_interleaved", False)
    theta = rope.number("rope_theta", Architecture.rope_theta)
    kind = rope.get("rope_type", "default")
    if kind in ("default", "linear"):
        return theta, RopeScaling(kind, rope.number("factor")) if kind == "linear" else None
    original = "original_max_position_embeddings"
    longest = settings.count("max_position_embeddings")
    positions = settings.count(original, rope.count(original, longest))
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor")
        return theta, RopeScaling(kind, rope.number("factor"), low, high, positions)
    factor = rope.number("factor", longest / positions)
    amplitude = 1 + (growth := 0.1 * math.log(max(factor, 1)))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = (1 + growth * rope.number("mscale")) / (
            1 + growth * rope.number("mscale_all_dim")
        )
    amplitude = rope.number("attention_factor", amplitude)
    low = rope.number("beta_slow", 1)
    high = rope.number("beta_fast", 32)
    truncate = "truncate" not in given or rope.flag("truncate")
    return theta, RopeScaling(kind, factor, low, high, positions, amplitude, truncate)
