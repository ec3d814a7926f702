"""The library's model with no weights: its class, its modules, its buffers and its layers."""

import json
import re
from collections.abc import Hashable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

from trainer.backends.transformers.dtypes import raise_to_fp32
from trainer.backends.transformers.mixing import attention as own_attention
from trainer.backends.transformers.state import keep_calls_apart, switch_off_state
from trainer.hub.classifier import SUFFIX

Json = dict[str, Any]

# Such keys of a config.json could name code on the hub, or change what a forward returns.
_IGNORED = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|(quantization|fusion)_config|return_dict"
    r"|output_(hidden_states|attentions|router_logits)|_name_or_path|transformers_version"
    r"|gradient_checkpointing|transformers_weights"
)
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # the library applies this only inside Kimi K2.5
_NOT_BY_LAYER = re.compile("token|architectures")  # lists whose length may equal that of the layers
_INDEX = re.compile(r"idx|index$|(^|_)id$|layer_n|number|depth")

own_attention.register()


class Refused(Exception):
    """Why a model cannot be trained, as a sentence that starts with "It" or "Its"."""


def cleaned(settings: Json) -> Json:
    """A config.json as the library is to read it, under the library's own `model_type`."""
    settings = _cleaned_value(respelled(settings))
    # AutoConfig does this too. Mistral's own class would give all layers the same window.
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        names = [str(name) for name in settings.get("architectures") or ()]
        classes = [name.replace("Mistral", "Ministral") for name in names]
        return settings | {"model_type": "ministral", "architectures": classes}
    return settings


def respelled(settings: Json) -> Json:
    """The settings with a `model_type` that the library knows, where it has another name there."""
    known = _OTHER_NAMES.get(str(settings.get("model_type")))
    return settings | {"model_type": known} if known else settings


def _cleaned_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned_value, value))
    if not isinstance(value, dict):
        return value
    if "__float__" in value:  # the library's way to write infinity
        return float(value["__float__"])
    return {key: _cleaned_value(item) for key, item in value.items() if not _IGNORED.fullmatch(key)}


def full_settings(model: Any) -> Json:
    """The model's settings, with all the defaults that config.json leaves out."""
    settings = json.loads(model.config.to_json_string(use_diff=False))
    return cleaned(settings) | {"architectures": [type(model).__name__]}


def class_names(settings: Json) -> tuple[Any, Any, Any]:
    """The library's classes for a `model_type`: with images, for text alone, and with no head."""
    kind = str(settings.get("model_type"))
    return (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind),
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind),
        modeling_auto.MODEL_MAPPING_NAMES.get(kind),
    )


def is_same_class(name: object, own: object) -> bool:
    """Publishers and the library differ in case and in underscores, as in KimiK25 and Kimi_K25."""
    return str(name).replace("_", "").lower() == str(own).replace("_", "").lower()


def classifier_name(settings: Json) -> str | None:
    """The library's sequence classifier for a `model_type`, if it has one."""
    kind = str(settings.get("model_type"))
    return modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(kind)


def token_logits(model: Any, **inputs: Any) -> Tensor:
    """A language model's logits, or a classifier's for each token, of which it would keep one."""
    if type(model).__name__.endswith(SUFFIX):
        return model.score(model.base_model(**inputs).last_hidden_state)
    return model(**inputs).logits


def model_class(settings: Json) -> Any:
    """The class that the settings name. Only the library's own classes are considered."""
    *with_heads, headless = class_names(settings)
    known = list(dict.fromkeys(filter(None, with_heads)))
    if not known:
        raise Refused(
            f"It is no causal language model that transformers {transformers.__version__} knows, "
            "and a model's own remote code never runs here. A newer transformers may know it."
        )
    given = settings.get("architectures") or known[:1]
    # The headless class is a language model too where its embedding is tied.
    for name in given if isinstance(given, list) else [given]:
        for own in filter(None, [*known, classifier_name(settings)]):
            if name == headless or is_same_class(name, own):
                return getattr(transformers, own)
    raise Refused(f"It has architectures={json.dumps(given)}, and not {' or '.join(known)}.")


def config_of(settings: Json) -> Any:
    transformers.logging.set_verbosity_error()
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(deepcopy(settings))
    # A wrapper's default may be to tie, although its text model and its published files do not.
    if "tie_word_embeddings" not in settings:
        text = config.get_text_config(decoder=True)
        if hasattr(text, "tie_word_embeddings"):
            config.tie_word_embeddings = text.tie_word_embeddings
    switch_off_state(config)
    return config


class _Undrawn(TorchFunctionMode):
    """Skips the initializers of tensors that have no values, which would only take time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_initializer = getattr(func, "__module__", None) == nn.init.__name__
        if is_initializer and "tensor" in kwargs and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)


def skeleton(settings: Json, attention: str, dtype: torch.dtype = torch.float32) -> Any:
    """The model with its parameters on the meta device, and its buffers' values on the CPU."""
    config = config_of(settings)
    with torch.device("meta"), _Undrawn():
        model = model_class(settings)._from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    if dtype != torch.float32:
        raise_to_fp32(model)
    for module in model.modules():
        # Left to itself, the library would choose the experts' kernel anew for each call.
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == "auto":
            module.config._experts_implementation = "grouped_mm"
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype)
        if type(module) is nn.Linear and not module._buffers:  # most modules, with nothing to fill
            vars(module)["_is_hf_initialized"] = True
    for param in model.parameters():
        vars(param)["_is_hf_initialized"] = True
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    keep_calls_apart(model)
    return model


def layers_of(model: Any) -> nn.ModuleList:
    """The decoder's layers. A vision tower has such a list too, but lies outside the decoder."""
    for part in (model.get_decoder(), model):
        lists = [module for module in part.modules() if isinstance(module, nn.ModuleList)]
        count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
        if lists:
            return max(lists, key=lambda each: (len(each) == count, size_of(each)))
    raise Refused("It has no list of layers.")


def size_of(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def stored_tensors(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Each parameter and stored buffer: a path to it, its global name, and the tensor.

    A tied parameter comes once for each path, and is named after the first.
    """
    names: dict[Tensor, str] = {}
    for path, tensor in model.state_dict(keep_vars=True).items():
        yield path, names.setdefault(tensor, path), tensor


def layer_kinds(model: Any, sizes: bool = True) -> list[Hashable]:
    """For each layer, a value that is the same for layers that compute alike."""
    layers = layers_of(model)
    text = model.config.get_text_config(decoder=True).to_dict()
    lists = [
        value
        for key, value in text.items()
        if isinstance(value, list) and len(value) == len(layers) and not _NOT_BY_LAYER.search(key)
    ]

    def plain(value: object) -> object:
        if isinstance(value, bool | str | None) or (sizes and isinstance(value, int)):
            return value
        return type(value).__name__

    def kind(index: int) -> Iterator[Hashable]:
        yield from (plain(values[index]) for values in lists)
        for module in layers[index].modules():
            yield type(module).__name__
            yield from ((k, plain(v)) for k, v in vars(module).items() if not _INDEX.search(k))
        tensors = chain(layers[index].named_parameters(), layers[index].named_buffers())
        yield from ((name, tensor.shape) for name, tensor in tensors if sizes)

    return [(tuple if sizes else frozenset)(kind(index)) for index in range(len(layers))]
