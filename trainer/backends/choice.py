"""Chooses the backend for a config."""

from contextlib import suppress

from trainer.backends.backend import backend_class
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.hub.config import dropout_notice, pretrained_architecture
from trainer.hub.files import source_name
from trainer.models.backends import configured_backend
from trainer.models.settings import NotNative
from trainer.models.units import ModelSpec


def described_by_backend(config: Config) -> ModelSpec:
    if source_name(config.model) and chosen_backend(config) == "transformers":
        _refuse_native_keys(config)
        from trainer.backends.transformers.cache import cached_spec  # without the backend's imports

        return cached_spec(config)
    return backend_class(configured_backend(config.model).name).describe(config)


def _refuse_native_keys(config: Config) -> None:
    """A model that is not native only for its attention dropout has another way to these keys."""
    model = config.model
    mesh = config.mesh
    keys = {
        f"mesh.tp={mesh.tp}": (mesh.tp or 1) > 1,
        f"mesh.cp={mesh.cp}": (mesh.cp or 1) > 1,
        "memory=selective": config.memory.kind == "selective",
    }
    if not (asked := next(filter(keys.get, keys), None)):
        return
    with suppress(NotNative):
        pretrained_architecture(model)
        if dropout_notice(model):
            raise InputError(
                f"{asked} needs a native family, and transformers computes {source_name(model)} "
                "to apply its attention dropout. Leave it out, or start a run without that dropout "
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
