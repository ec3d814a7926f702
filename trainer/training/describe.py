"""From a config to the description of its model."""

from trainer.config.schema import Config, ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.emulated import emulated_spec
from trainer.models.family import configured_architecture
from trainer.models.native import native_spec
from trainer.models.settings import NotNative
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """It reads no weights, and imports no torch for a native family."""
    model, seq_len = config.model, config.data.seq_len
    if model.kind == "emulated":
        return emulated_spec(model)
    if model.kind == "custom":
        from trainer.nn.custom import custom_spec

        return custom_spec(model, seq_len)
    architecture: Architecture | None
    if model.kind != "hf":
        architecture = configured_architecture(model, seq_len)
    elif not (architecture := _native_architecture(model)):
        from trainer.library.describe import library_spec

        return library_spec(config)
    return native_spec(model.kind, architecture, config.lora, seq_len)


def _native_architecture(model: ModelConfig) -> Architecture | None:
    """None where the library's own modules are to compute the model."""
    from trainer.hub.config import pretrained_architecture

    try:
        return None if model.backend == "transformers" else pretrained_architecture(model)
    except NotNative:
        if model.backend == "native":
            raise
        return None
