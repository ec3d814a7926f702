"""A Hugging Face model's published tensors and settings."""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.files import GENERATION, optional_file, read_json, read_settings, weight_files
from trainer.hub.tensor_files import LazyTensor


def published_tensors(source: ModelConfig) -> dict[str, LazyTensor]:
    """A model's tensors by their names. Only the files' headers are read."""
    tensors = {}
    for path in weight_files(source):
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    header, read = file.get_slice(name), partial(_mapped, path, name)
                    tensors[name] = LazyTensor(header.get_dtype(), (*header.get_shape(),), read)
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is not a whole safetensors file ({error}). Download or copy it "
                "again; a clone made without Git LFS holds only pointers."
            ) from None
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
