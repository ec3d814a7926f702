"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.client import Repository

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # of config.json, for weights under another name
ADAPTER = "adapter_config.json"
GENERATION = "generation_config.json"
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
JSON_LIMIT = 64 << 20


def source_name(model: ModelConfig) -> str | None:
    """The hub name or path that a model's config.json comes from, with or without its weights."""
    return model.pretrained or model.config


def source_key(model: ModelConfig) -> str:
    return "model.config" if model.config else "model.pretrained"


def shown_source(model: ModelConfig) -> str:
    return f"{source_key(model)}={source_name(model)}"


def _given_file(model: ModelConfig) -> Path | None:
    path = Path(model.config).expanduser().absolute() if model.config else None
    return path if path and path.is_file() else None


def files_source(model: ModelConfig) -> str | None:
    """The hub name or folder with the model's other files, such as its tokenizer's.

    A file that is not called config.json stands alone: its neighbours may be other models'.
    """
    if file := _given_file(model):
        return str(file.parent) if file.name == CONFIG else None
    return source_name(model)


def local_folder(model: ModelConfig) -> Path | None:
    """The model's folder, or None if it has a name on the hub."""
    name = source_name(model)
    if not name:
        raise InputError("model=hf needs model.pretrained=NAME_OR_FOLDER.")
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if file := _given_file(model):
        return file.parent
    if model.config and (name.endswith(".json") or _is_path(name)):
        raise InputError(
            f"model.config={name} does not exist. Give a config.json, the folder that holds it, "
            "or a hub name such as Qwen/Qwen3-0.6B."
        )
    if path.exists() or _is_path(name):
        raise InputError(
            f"model.pretrained={name} is not a folder. Give the folder that holds config.json, "
            "or a hub name such as HuggingFaceTB/SmolLM2-135M."
        )
    return None


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def optional_file(model: ModelConfig, name: str, refresh: bool = False) -> Path | None:
    if (file := _given_file(model)) and file.name != CONFIG:
        return file if name == CONFIG else None
    if folder := local_folder(model):
        return folder / name if (folder / name).is_file() else None
    repository = Repository(source_key(model), str(source_name(model)), model.revision)
    return repository.file(name, refresh)


def _missing(model: ModelConfig, what: str, advice: str) -> InputError:
    shown = shown_source(model)
    if local_folder(model):
        return InputError(f"{shown} has no {what}. {advice}")
    return InputError(
        f"{shown} is not a folder, and neither the hub nor its cache gave {what} for that name. "
        f"Check the name and the connection. {advice}"
    )


def config_file(model: ModelConfig, refresh: bool = False) -> Path:
    if path := optional_file(model, CONFIG, refresh):
        return path
    refuse_adapter(model)
    advice = "A checkpoint goes in checkpoint.init_from."
    raise _missing(model, "config.json", advice if local_folder(model) else "Or give a folder.")


def read_settings(model: ModelConfig) -> dict[str, Any]:
    """The model's config.json. Random weights are not quantized, whatever it says."""
    settings = read_json(config_file(model))
    return without_quantization(settings) if model.config else settings


def without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }


def refuse_adapter(model: ModelConfig) -> None:
    """`from_pretrained` applies an adapter that it finds, also beside a whole model's files."""
    if not model.config and optional_file(model, ADAPTER):
        raise InputError(
            f"model.pretrained={model.pretrained} holds a PEFT adapter ({ADAPTER}), and a whole "
            f"model is needed here. {merge_advice(model)}"
        )


def merge_advice(model: ModelConfig) -> str:
    """Say how to make a whole model of the adapter that `model.pretrained` names."""
    folder = local_folder(model)
    source = json.dumps(str(folder or model.pretrained))
    source += f", revision={json.dumps(model.revision)}" if model.revision else ""
    # The library takes the base from beside the adapter only in a folder.
    is_beside = folder and (folder / "config.json").is_file()
    adapter = optional_file(model, ADAPTER)
    settings = read_json(adapter) if adapter else {}
    base = str(folder if is_beside else settings.get("base_model_name_or_path"))
    # A subfolder that does not exist keeps the library from applying the adapter already.
    bare = f'{json.dumps(base)}, adapter_kwargs={{"subfolder": "none"}}'
    loading = f"AutoModelForCausalLM.from_pretrained({bare})"
    if settings.get("task_type") == "SEQ_CLS":
        loading = f"AutoModelForSequenceClassification.from_pretrained({bare}, num_labels=1)"
    steps = [
        "import peft, transformers as t",
        f"m = t.{loading}",
        f'peft.PeftModel.from_pretrained(m, {source}).merge_and_unload().save_pretrained("merged")',
    ]
    keys = "model.pretrained=merged"
    if optional_file(model, "tokenizer_config.json"):
        steps.append(f't.AutoTokenizer.from_pretrained({source}).save_pretrained("merged")')
    else:
        keys += f" data.tokenizer={base}"
    return (
        f"To start from a whole model, merge it with this command, and then use {keys}:\n"
        f"  python -c {shlex.quote('; '.join(steps))}"
    )


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a config.json that describes the language model, as in `get_text_config`."""
    parts = (settings.get(key) for key in ("decoder", "generator", "text_config"))
    return next((part for part in parts if isinstance(part, dict)), settings)


def quantization_of(settings: dict[str, Any]) -> Any:
    """A wrapper may have its `quantization_config` in its text model's settings."""
    return settings.get("quantization_config") or text_settings(settings).get("quantization_config")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > JSON_LIMIT:
            raise InputError(f"{path} is larger than {JSON_LIMIT >> 20} MiB, the limit.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def broken_file(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is not a whole safetensors file ({error}). Download or copy it again; a clone "
        "made without Git LFS holds only pointers."
    )


def weight_files(model: ModelConfig) -> list[Path]:
    """List the safetensors files, after downloading those that the hub's cache lacks."""
    names = _weight_names(model)
    index = next(filter(None, (optional_file(model, name) for name in names)), None)
    if not index:
        advice = "Pickled weights are not read: save them again as safetensors."
        raise _missing(model, " or ".join(names), advice)
    if index.suffix != ".json":
        return [index]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
        raise InputError(f"{index} has no weight_map from tensors to file names.")
    files = []
    for name in sorted(set(places.values())):
        if Path(name).name != name:
            raise InputError(f"{index} names {name}, which does not lie beside it.")
        if not (path := optional_file(model, name)):
            raise _missing(model, name, f"{index.name} lists it.")
        files.append(path)
    return files


def _weight_names(model: ModelConfig) -> list[str]:
    """Where `from_pretrained` looks for the weights or their index, in its order."""
    named = read_json(config_file(model)).get(WEIGHTS_KEY)
    if named is None:
        return [WEIGHTS, INDEX]
    if not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(named)):
        raise InputError(
            f"model.pretrained={model.pretrained} has {WEIGHTS_KEY}={json.dumps(named)} in "
            "config.json. It must name a safetensors file, or their index, beside config.json."
        )
    return [named]


def pinned(model: ModelConfig) -> ModelConfig:
    """The same model under a name that cannot move: an absolute path, or a hub commit."""
    if folder := local_folder(model):
        if model.revision:
            raise InputError(
                f"model.revision={model.revision} applies to hub models, and "
                f"{shown_source(model)} is {'a file' if _given_file(model) else 'a folder'}. "
                "Leave model.revision out."
            )
        if model.config:
            return replace(model, config=str(_given_file(model) or folder))
        return replace(model, pretrained=str(folder))
    # The hub's cache keeps a file in a folder named after its commit.
    return replace(model, revision=config_file(model, refresh=True).parent.name)


def fetch_weights(model: ModelConfig) -> None:
    """Download a hub model once, so that ranks find it in the cache."""
    weight_files(model)
    optional_file(model, GENERATION)
