"""From a config to the description of its model."""

import importlib.metadata
from contextlib import suppress
from dataclasses import replace

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.hub.config import dropout_notice, pretrained_architecture
from trainer.models.emulated import emulated_spec
from trainer.models.family import configured_architecture
from trainer.models.native import native_spec
from trainer.models.settings import NotNative
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """It reads no weights, and imports no torch for a native family."""
    spec = _described(config)
    model = config.model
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
    model = config.model
    seq_len = config.data.seq_len
    if model.kind == "emulated":
        return emulated_spec(model)
    if model.kind == "custom":
        from trainer.backends.custom.units import custom_spec

        return custom_spec(model, seq_len)
    if model.kind != "hf":
        architecture = configured_architecture(model, seq_len)
    elif chosen_backend(config) != "transformers":
        architecture = pretrained_architecture(model)
    else:
        _refuse_native_keys(config)
        from trainer.backends.transformers.describe import library_spec

        return library_spec(config)
    return native_spec(model.kind, architecture, config.lora, seq_len)


def _refuse_native_keys(config: Config) -> None:
    """A model that is not native only for its attention dropout has another way to these keys."""
    model = config.model
    mesh = config.mesh
    keys = {
        f"mesh.tp={mesh.tp}": (mesh.tp or 1) > 1,
        f"mesh.cp={mesh.cp}": (mesh.cp or 1) > 1,
        "model.compile=true": model.compile,
        "memory=selective": config.memory.kind == "selective",
    }
    if not (asked := next(filter(keys.get, keys), None)):
        return
    with suppress(NotNative):
        pretrained_architecture(model)
        if dropout_notice(model):
            raise InputError(
                f"{asked} needs a native family, and transformers computes {model.pretrained} to "
                "apply its attention dropout. Leave it out, or start a run without that dropout "
                "with model.backend=native."
            )


def chosen_backend(config: Config, was_native: bool = False) -> str:
    """What an imported model's `model.backend` comes to. It stays `auto` for an exact family.

    An inexact family is taken only for tp or cp, which the library's layers lack, or for weights
    that were trained natively, since the two backends name them differently.
    """
    model = config.model
    if model.backend != "auto":
        return model.backend
    try:
        pretrained_architecture(model)
    except NotNative:
        return "transformers"
    if not dropout_notice(model):
        return "auto"
    divides_layers = (config.mesh.tp or 1) > 1 or (config.mesh.cp or 1) > 1
    return "native" if was_native or divides_layers else "transformers"
