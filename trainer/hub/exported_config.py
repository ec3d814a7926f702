"""The JSON files that tell `transformers` what an exported folder holds."""

from typing import Any

from trainer.hub.files import quantization_of, text_settings
from trainer.hub.names import hub_tensors
from trainer.models.architecture import Architecture
from trainer.models.family import family_of
from trainer.models.units import ModelSpec


def model_settings(architecture: Architecture, seq_len: int) -> dict[str, Any]:
    """config.json for a built-in model, in the spelling that old and new releases both read."""
    family = family_of(architecture.family)
    return {
        "architectures": [family.model_class],
        "model_type": architecture.family,
        "torch_dtype": "float32",
        "vocab_size": architecture.vocab,
        "tie_word_embeddings": architecture.tie_embeddings,
        "initializer_range": architecture.init_std,
        "bos_token_id": None,
        "eos_token_id": None,
        **family.write(architecture, seq_len),
    }


def builtin_source(model: ModelSpec, seq_len: int) -> dict[str, Any]:
    """Describe a built-in model as `PretrainedWeights.record` describes an imported one."""
    assert model.architecture
    return {
        "config": model_settings(model.architecture, seq_len),
        "generation_config": None,
        "dtypes": dict.fromkeys(hub_tensors(model), "F32"),
    }


def states_bf16(settings: dict[str, Any]) -> bool:
    """Whether a config.json asks for weights in bf16. A new model's are otherwise in fp32."""
    parts = (settings, text_settings(settings))
    stated = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return next(filter(None, stated), None) == "bfloat16"


def drawn_source(published: dict[str, Any], dtypes: dict[str, str]) -> dict[str, Any]:
    """Describe a model of `model.config` as `Pretrained.record` describes an imported one."""
    source = published | {"dtypes": dtypes}
    return source if states_bf16(published["config"]) else in_fp32(source)


def as_trained(source: dict[str, Any], stop_tokens: list[int], vocab: int) -> dict[str, Any]:
    """The source's settings, with the stop tokens that the run has taught the model."""
    stop_tokens = [token for token in stop_tokens if token < vocab]
    settings = source["config"]
    if settings.get("eos_token_id") is None and isinstance(settings.get("text_config"), dict):
        settings = settings | {
            "text_config": with_stop_tokens(settings["text_config"], stop_tokens)
        }
    else:
        settings = with_stop_tokens(settings, stop_tokens)
    generation = source["generation_config"]
    return source | {
        "config": settings,
        "generation_config": generation and with_stop_tokens(generation, stop_tokens),
    }


def in_fp32(source: dict[str, Any]) -> dict[str, Any]:
    """The source's record, with every 16-bit tensor and the stated type widened to fp32."""

    def widened(settings: dict[str, Any]) -> dict[str, Any]:
        parts = {key: widened(value) for key, value in settings.items() if isinstance(value, dict)}
        stated = [key for key in ("dtype", "torch_dtype") if settings.get(key)]
        return settings | parts | dict.fromkeys(stated, "float32")

    narrow = [name for name, dtype in source["dtypes"].items() if dtype in ("BF16", "F16")]
    dtypes = source["dtypes"] | dict.fromkeys(narrow, "F32")
    return source | {"config": widened(source["config"]), "dtypes": dtypes}


def generation_settings(source: dict[str, Any]) -> dict[str, Any]:
    """What `generate` goes by: generation_config.json, or else the stop tokens in config.json."""
    if source["generation_config"]:
        return dict(source["generation_config"])
    settings = source["config"]
    if settings.get("eos_token_id") is None:
        settings = settings.get("text_config") or settings
    return {"eos_token_id": settings.get("eos_token_id")}


def exported_stop_tokens(source: dict[str, Any] | None, taught: list[int], vocab: int) -> list[int]:
    """The tokens at which `generate` stops on an export. A built-in model has no `source`."""
    exported = as_trained(source or {"config": {}, "generation_config": None}, taught, vocab)
    return _stop_tokens(generation_settings(exported))


def _stop_tokens(settings: dict[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [] if given is None else given if isinstance(given, list) else [given]


def is_quantized(settings: dict[str, Any]) -> bool:
    return bool(quantization_of(settings))


def with_length(
    settings: dict[str, Any], architecture: Architecture, seq_len: int
) -> dict[str, Any]:
    """An imported config.json, raised to the length that the model was trained at."""
    default = family_of(architecture.family).defaults.get("max_position_embeddings", seq_len)
    if architecture.positions or seq_len <= (settings.get("max_position_embeddings") or default):
        return settings
    settings = settings | {"max_position_embeddings": seq_len}
    scaling = architecture.rope_scaling
    if scaling and scaling.original_positions:  # its frequencies would follow the new length
        key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
        original = {"original_max_position_embeddings": scaling.original_positions}
        settings[key] = settings[key] | original | {"factor": scaling.factor}
    return settings


def with_stop_tokens(settings: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    """A config.json or generation_config.json whose `eos_token_id` also holds these tokens."""
    old = _stop_tokens(settings)
    every = old + [token for token in tokens if token not in old]
    if every == old:
        return settings
    return settings | {"eos_token_id": every if len(every) > 1 else every[0]}
