"""From a config to the description of its model."""

import importlib.metadata
from dataclasses import replace

from trainer.config.schema import Config, ModelConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.emulated import emulated_spec
from trainer.models.family import configured_architecture
from trainer.models.native import native_spec
from trainer.models.settings import NotNative
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """It reads no weights, and imports no torch for a native family."""
    spec, model = _described(config), config.model
    if model.router_loss and spec.router_loss is None:
        lack = "routers that allow no such loss" if spec.experts else "no experts"
        raise InputError(
            f"model.router_loss={model.router_loss:g} does not apply to this model, which has "
            f"{lack}. Leave it out."
        )
    if model.compile and not spec.architecture:
        raise InputError(
            "model.compile=true applies only to Stagewise's native families. Leave it out."
        )
    if model.router_loss is None or spec.router_loss is None:
        return spec
    return replace(spec, router_loss=model.router_loss)


def library_version(model: ModelSpec) -> dict[str, str]:
    """What the hosts must also agree on where `transformers` computes the model."""
    if not model.library:
        return {}
    return {"the version of transformers": importlib.metadata.version("transformers")}


def _described(config: Config) -> ModelSpec:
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
