"""A Hugging Face model's published tensors and settings."""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer.config.schema import ModelConfig
from trainer.hub.files import (
    GENERATION,
    broken_file,
    optional_file,
    read_json,
    read_settings,
    weight_files,
)
from trainer.hub.tensor_files import LazyTensor


def published_tensors(source: ModelConfig) -> dict[str, LazyTensor]:
    """A model's tensors by their names. Only the files' headers are read."""
    files = map(tensors_in, weight_files(source))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def tensors_in(path: Path) -> dict[str, LazyTensor]:
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                read = partial(_mapped, path, name)
                tensors[name] = LazyTensor(header.get_dtype(), (*header.get_shape(),), read)
    except (SafetensorError, OSError) as error:
        raise broken_file(path, error) from None
    return tensors


def _mapped(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def published_settings(source: ModelConfig) -> dict[str, Any]:
    generation = optional_file(source, GENERATION)
    return {
        "config": read_settings(source),
        "generation_config": read_json(generation) if generation else None,
    }
