"""From a config to the description of its model."""

from trainer.config.schema import Config
from trainer.models.emulated import emulated_spec
from trainer.models.family import configured_architecture
from trainer.models.native import native_spec
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """Imports torch only for a user's own model, and reads no weights."""
    model, seq_len = config.model, config.data.seq_len
    if model.kind == "emulated":
        return emulated_spec(model)
    if model.kind == "custom":
        from trainer.nn.custom import custom_spec

        return custom_spec(model, seq_len)
    if model.kind == "hf":
        from trainer.hub.config import pretrained_architecture

        shape = pretrained_architecture(model)
    else:
        shape = configured_architecture(model, seq_len)
    return native_spec(model.kind, shape, config.lora, seq_len)
