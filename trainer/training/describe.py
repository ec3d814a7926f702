"""From a config to the description of its model."""

from dataclasses import replace

from trainer.backends.choice import backend_for
from trainer.config.schema import Config, LossConfig
from trainer.errors import InputError
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """It reads no weights, and imports no torch for a native family."""
    model = config.model
    spec = backend_for(config).describe(config)
    if model.config:
        spec = replace(spec, from_config=True)
    if model.router_loss and spec.router_loss is None:
        lack = "routers that allow no such loss" if spec.experts else "no experts"
        raise InputError(
            f"model.router_loss={model.router_loss:g} does not apply to this model, which has "
            f"{lack}. Leave it out."
        )
    if model.compile and not spec.backend.supports_compile:
        raise InputError(
            "model.compile=true applies only to Stagewise's native families. Leave it out."
        )
    if config.loss != LossConfig() and not spec.backend.supports_losses:
        raise InputError(
            f"loss={config.loss.kind} does not apply to model={spec.backend.name}, whose last unit "
            "computes its own loss. Leave it out."
        )
    if model.router_loss is None or spec.router_loss is None:
        return spec
    return replace(spec, router_loss=model.router_loss)
