"""A Hugging Face config.json as an Architecture, read as `transformers` reads it."""

from dataclasses import replace

from trainer.config.schema import ModelConfig
from trainer.hub.files import read_settings, shown_source, text_settings
from trainer.models.architecture import Architecture
from trainer.models.family import Family, family_names, family_of
from trainer.models.settings import Settings

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def _read(model: ModelConfig) -> tuple[Family, Settings]:
    found = Settings(shown_source(model), read_settings(model))
    if found.get("model_type") not in family_names():
        raise found.unsupported("model_type", f"The native ones are {', '.join(family_names())}.")
    family = family_of(found.get("model_type"))
    values = found.values
    aliased = {key: values[alias] for alias, key in family.aliases.items() if alias in values}
    return family, Settings(found.shown, family.defaults | values | aliased)


def pretrained_architecture(model: ModelConfig) -> Architecture:
    """Reads config.json alone, and refuses whatever would be computed differently here."""
    family, settings = _read(model)
    classes = settings.get("architectures", [])
    # The headless class is a language model too where its embedding is tied.
    headless = f"{settings.get('model_type')}model"
    known = (family.model_class.lower(), family.classifier_class.lower(), headless)
    if not isinstance(classes, list) or any(str(name).lower() not in known for name in classes):
        raise settings.unsupported("architectures", f"The native one is {family.model_class}.")
    if settings.get("quantization_config"):
        raise settings.unsupported("quantization_config", "The native families read plain weights.")
    if "AutoModel" in str(settings.get("auto_map")):
        raise settings.unsupported("auto_map", "That asks for remote code, which never runs here.")
    if settings.get("per_layer_config"):
        raise settings.unsupported("per_layer_config", "A native family's layers are all alike.")
    settings.only("is_causal", True)
    architecture = family.read(settings, model)
    if model.config:
        std = settings.number("initializer_range", Architecture.init_std)
        architecture = replace(architecture, init_std=std)
    return replace(
        architecture,
        tie_embeddings=settings.flag("tie_word_embeddings"),
        dropout=architecture.dropout if model.dropout is None else model.dropout,
        attention=model.attention,
    )


def context_length(model: ModelConfig) -> int | None:
    """The number of positions that a model is made for, if config.json or its family says."""
    given = text_settings(read_settings(model))
    kind = given.get("model_type")
    defaults = family_of(kind).defaults if kind in family_names() else {}
    stated = (settings.get(key) for settings in (given, defaults) for key in _CONTEXT_KEYS)
    return next((length for length in stated if type(length) is int and length > 0), None)


def length_notice(model: ModelConfig, seq_len: int, key: str = "data.seq_len") -> str | None:
    """What to tell the user about sequences that are longer than the model was made for."""
    settings = _read(model)[1]
    length = settings.get("max_position_embeddings")  # learned positions are never exceeded
    if type(length) is not int or seq_len <= length:
        return None
    raised = f"max_position_embeddings={seq_len}"
    if key != "data.seq_len":
        raised = "the length of the longest document, if that is more"
    return (
        f"{key}={seq_len} is more than the max_position_embeddings={length} of "
        f"{settings.shown}. RoPE is not rescaled, so the loss at later positions may start high. "
        f"An exported model will have {raised}."
    )


def dropout_notice(model: ModelConfig) -> str | None:
    """Name the attention dropout that a native family would leave out, or return None.

    That is the only setting which makes a native family inexact without being refused.
    """
    family, settings = _read(model)
    key = family.attention_dropout_key
    if model.dropout == 0 or not settings.probability(key):
        return None
    return (
        f"{settings.shown} asks for attention dropout ({key}={settings.get(key)}), which is not "
        "applied by a native family. A new run with model.backend=transformers applies it, but "
        "cannot use mesh.tp or mesh.cp."
    )
