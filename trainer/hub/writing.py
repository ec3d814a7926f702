"""Writes a Hugging Face model into a folder, one tensor at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from huggingface_hub.constants import SAFETENSORS_WEIGHTS_FILE_PATTERN
from torch import Tensor

from trainer.hub.files import GENERATION, INDEX, WEIGHTS_KEY
from trainer.hub.names import HubTensor
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.models.parameters import ParamSpec, Shard

SHARD_BYTES = 5 * 10**9
Weights = Callable[[ParamSpec, Shard], Tensor]


def lazy_tensor(tensor: HubTensor, weights: Weights, dtype: str = "F32") -> LazyTensor:
    def make() -> Tensor:
        if tensor.expert is not None:
            matrix = weights(tensor.params[0], Shard(0, tensor.expert, tensor.expert + 1))[0]
            return matrix[tensor.rows.start : tensor.rows.stop]
        parts = [weights(param, param.shard()) for param in tensor.params]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.mT if tensor.transposed else whole

    return LazyTensor(dtype, tensor.shape, make)


def write_model_files(folder: Path, source: dict[str, Any], tensors: dict[str, LazyTensor]) -> None:
    # The weights are written under their usual names, whatever the published ones were.
    settings = {key: value for key, value in source["config"].items() if key != WEIGHTS_KEY}
    write_settings(folder / "config.json", settings)
    if source["generation_config"] is not None:
        write_settings(folder / GENERATION, source["generation_config"])
    write_shards(folder, tensors)


def write_shards(folder: Path, tensors: dict[str, LazyTensor]) -> None:
    """Write one file, or several with an index if the tensors take more than SHARD_BYTES."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.size,
        filename_pattern=SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_settings(folder / INDEX, index)


def write_settings(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
