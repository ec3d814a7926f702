"""An Architecture as a manifest stores it."""

from dataclasses import fields
from typing import Any

from trainer.models.architecture import Architecture, RopeScaling

# These are stored as they are, so that a whole number in a config.json is exported as one.
_PLAIN_FIELDS = [
    field.name
    for field in fields(Architecture)
    if field.name not in ("attention_dropout", "rope_scaling", "dense_layers")
]
# Each stored name, with the field that holds its value.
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
    return {name: getattr(architecture, name) for name in _PLAIN_FIELDS} | {
        "rope_scaling": scaling and {n: getattr(scaling, f) for n, f in _SCALING_FIELDS.items()},
        "dense_layers": list(architecture.dense_layers),
    }


def read_architecture(stored: dict[str, Any]) -> Architecture:
    """Names that an older manifest lacks take their defaults."""
    values = {name: stored[name] for name in _PLAIN_FIELDS if name in stored}
    if scaling := stored["rope_scaling"]:
        scaling = {"rope_type": "llama3"} | scaling
        values["rope_scaling"] = RopeScaling(**{_SCALING_FIELDS[n]: v for n, v in scaling.items()})
    return Architecture(**values, dense_layers=tuple(stored.get("dense_layers", ())))
