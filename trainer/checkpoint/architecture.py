"""An Architecture as a manifest stores it. The stored names never follow a renamed field."""

from typing import Any

from trainer.models.architecture import Architecture, RopeScaling

# Each stored name, with the field that holds its value.
_FIELDS = {
    name: name
    for name in (
        *("family", "layers", "hidden", "heads", "kv_heads", "head_dim", "mlp", "vocab"),
        *("tie_embeddings", "dropout", "rope_theta", "norm_eps", "init_std", "attention"),
        *("sliding_window", "positions", "qkv_bias", "out_bias", "mlp_bias", "padding_token"),
        *("experts", "experts_per_token", "expert_mlp", "normalize_choices", "router_loss"),
    )
}
_SCALING_FIELDS = {
    "rope_type": "kind",
    "factor": "factor",
    "low_freq_factor": "low_turns",
    "high_freq_factor": "high_turns",
    "original_positions": "original_positions",
    "attention_factor": "amplitude",
    "truncate": "truncate",
}


def write_architecture(architecture: Architecture) -> dict[str, Any]:
    scaling = architecture.rope_scaling
    return {name: getattr(architecture, field) for name, field in _FIELDS.items()} | {
        "rope_scaling": scaling and {n: getattr(scaling, f) for n, f in _SCALING_FIELDS.items()},
        "dense_layers": list(architecture.dense_layers),
    }


def read_architecture(stored: dict[str, Any]) -> Architecture:
    """Names that an older manifest lacks take their defaults."""
    values = {field: stored[name] for name, field in _FIELDS.items() if name in stored}
    if scaling := stored["rope_scaling"]:
        scaling = {"rope_type": "llama3"} | scaling
        values["rope_scaling"] = RopeScaling(**{_SCALING_FIELDS[n]: v for n, v in scaling.items()})
    return Architecture(**values, dense_layers=tuple(stored.get("dense_layers", ())))
