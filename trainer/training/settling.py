"""Writes into a config what has been chosen for an imported model, so that a run keeps it."""

from dataclasses import replace

from trainer.backends.backend import backend_of
from trainer.backends.choice import chosen_backend
from trainer.checkpoint.adapters import described_as_stored
from trainer.checkpoint.architecture import read_architecture
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.compatibility import stored_lora
from trainer.checkpoint.folder import first_sound
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.resume import find_origin
from trainer.config.composition.suggestions import PRETRAINING
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.hub.adapter import PublishedAdapter, is_beside_its_base
from trainer.hub.config import context_length
from trainer.hub.files import refuse_adapter, source_name
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.training.describe import describe


def settle_model(config: Config) -> tuple[Config, ModelSpec]:
    """Describe the model, and fix an imported one's backend and the weight of its router's loss.

    A checkpoint's weights keep their backend, and a resumed run keeps that weight too.
    """
    if not source_name(config.model):
        return config, describe(config)
    origin = find_origin(config) if config.run.dir else None
    manifest = first_sound(origin.folders)[0].manifest if origin else None
    if not manifest:  # a checkpoint says itself what its weights are
        if not is_beside_its_base(config.model):
            refuse_adapter(config.model)
        _refuse_random_base(config)
    if config.model.adapter:
        _check_adapter(config, manifest)
    config = _within_context(config)
    config = replace(config, model=replace(config.model, backend=_backend(config, manifest)))
    config, model = described_as_stored(config, manifest, describe)
    if model.router_loss is None or config.model.router_loss is not None:
        return config, model
    if origin and manifest and not origin.weights_only:
        model = replace(model, router_loss=_stored_router_weight(manifest, model))
    return replace(config, model=replace(config.model, router_loss=model.router_loss)), model


def _check_adapter(config: Config, manifest: Manifest | None) -> None:
    """A checkpoint's weights take the place of the adapter that an earlier run started from."""
    name = str(config.model.adapter)
    if not manifest:
        PublishedAdapter(name).check_fit(config.lora, loss_of(config.loss).head == "score")
    elif config.lora.rank and not stored_lora(manifest).rank:
        raise InputError(
            f"The adapter {name} needs the base that it was trained on, and this run starts from "
            "a checkpoint of a whole model. Leave checkpoint.init_from out and use a new run.dir, "
            "or give that checkpoint a new adapter with model.adapter=null "
            f"model.pretrained={config.model.pretrained}."
        )


def _refuse_random_base(config: Config) -> None:
    if config.model.config and config.lora.rank:
        raise InputError(
            f"lora.rank={config.lora.rank} would freeze the random weights of model.config="
            f"{config.model.config}. Use lora.rank=0 to train them, or give trained weights with "
            "model.pretrained in place of model.config, or with checkpoint.init_from."
        )


def _within_context(config: Config) -> Config:
    """The suggested length of pre-training gives way to a model that is made for less."""
    data = config.data
    is_suggested = data.seq_len == PRETRAINING["data.seq_len"] and data.max_len != data.seq_len
    if not (config.model.config and is_suggested):
        return config
    context = context_length(config.model) or data.seq_len
    return replace(config, data=replace(data, seq_len=min(data.seq_len, context)))


def _backend(config: Config, manifest: Manifest | None) -> str:
    if not manifest or config.model.backend != "auto":
        return chosen_backend(config)
    if stored_config(manifest.config).model.backend == "transformers":
        return "transformers"
    return chosen_backend(config, was_native=bool(manifest.architecture))


def _stored_router_weight(manifest: Manifest, model: ModelSpec) -> float | None:
    """Up to 0.2.0 a run stored only a weight that was given, and else used the published one."""
    if (weight := stored_config(manifest.config).model.router_loss) is not None:
        return weight
    if manifest.architecture:
        return read_architecture(manifest.architecture).router_loss
    if not manifest.source:  # another model, whose resume is refused
        return model.router_loss
    return backend_of(model).published_router_weight(manifest.source["config"])
