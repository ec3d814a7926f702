"""From a config to the description of its model."""

from dataclasses import replace

from trainer.backends.choice import described_by_backend
from trainer.config.schema import Config, LossConfig
from trainer.data.limits import why_rows
from trainer.data.records.demand import needs_examples
from trainer.errors import InputError
from trainer.hub.classifier import check_published_head
from trainer.hub.files import source_name
from trainer.losses.registry import loss_of
from trainer.models.balancing import with_balancing
from trainer.models.units import ModelSpec


def describe(config: Config) -> ModelSpec:
    """It reads no weights, and imports no torch for a native family or a cached model."""
    model = config.model
    if source_name(model):
        check_published_head(model, loss_of(config.loss).head == "score")
    spec = described_by_backend(config)
    if model.config:
        spec = replace(spec, from_config=True)
    if model.compile and not spec.backend.supports_compile:
        raise InputError(
            f"model.compile=true does not apply to model={spec.backend.name}. Leave it out."
        )
    if config.loss != LossConfig() and not spec.backend.supports_losses:
        loss = config.loss
        given = f"loss.z_weight={loss.z_weight:g}" if loss.z_weight else f"loss={loss.kind}"
        raise InputError(
            f"{given} does not apply to model={spec.backend.name}, whose last unit "
            "computes its own loss. Leave it out."
        )
    if needs_examples(config) and (cause := why_rows(config)):
        raise InputError(
            f"loss={config.loss.kind} reads whole examples, but with {cause} documents lie in "
            "rows. Leave that out, or use loss=cross_entropy."
        )
    return with_balancing(config, spec)
