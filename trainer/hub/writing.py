"""Writes a Hugging Face model or a PEFT adapter into a folder, one tensor at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.config.schema import LoraConfig
from trainer.hub.exported_config import peft_settings
from trainer.hub.files import GENERATION, INDEX, WEIGHTS
from trainer.hub.names import HEAD, HubTensor, hub_tensors, model_family, trained_tables
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

SHARD_BYTES = 5 * 10**9
_Weights = Callable[[ParamSpec, Shard], Tensor]


class NativeExport:
    """Gives a native family's parameters the names and forms that they have on the hub."""

    def __init__(self, model: ModelSpec) -> None:
        assert model.architecture
        self.model, self.vocab = model, model.architecture.vocab

    def write_model(self, folder: Path, source: dict[str, Any], weights: _Weights) -> None:
        """`source` gives the settings and the tensors' names and types, as `record` does."""
        dtypes, tensors = source["dtypes"], hub_tensors(self.model)
        # A source may leave the prefix out, and may hold a tied embedding under the head's name.
        prefix = model_family(self.model).body_prefix
        spelled = {HEAD: next(iter(tensors.values())), **tensors}
        spelled |= {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        entries = {name: _lazy(spelled[name], dtypes[name], weights) for name in dtypes}
        write_model_files(folder, source, entries)

    def adapter(
        self, lora: LoraConfig, base: str, revision: str | None, weights: _Weights
    ) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
        """The settings and the tensors of a PEFT adapter."""
        model, family = self.model, model_family(self.model)
        adapted = (name.split(".")[-2] for name in model.params if name.endswith(".lora_b"))
        targets, tables = list(dict.fromkeys(map(family.hub_name, adapted))), trained_tables(model)
        tied = "head.weight" not in model.params
        settings = peft_settings(lora, base, revision, targets, family.transposed, [*tables], tied)
        tensors = hub_tensors(model, adapters=True)
        return settings, {name: _lazy(tensor, "F32", weights) for name, tensor in tensors.items()}


def write_model_files(folder: Path, source: dict[str, Any], tensors: dict[str, LazyTensor]) -> None:
    write_settings(folder / "config.json", source["config"])
    if source["generation_config"] is not None:
        write_settings(folder / GENERATION, source["generation_config"])
    write_shards(folder, tensors)


def write_adapter(folder: Path, settings: dict[str, Any], tensors: dict[str, LazyTensor]) -> None:
    write_tensors(folder / "adapter_model.safetensors", tensors)
    write_settings(folder / "adapter_config.json", settings)


def _lazy(tensor: HubTensor, dtype: str, weights: _Weights) -> LazyTensor:
    def make() -> Tensor:
        parts = [weights(param, param.shard()) for param in tensor.params]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.T if tensor.transposed else whole

    return LazyTensor(dtype, tensor.shape, make)


def write_shards(folder: Path, entries: dict[str, LazyTensor]) -> None:
    """Write one file, or several with an index if the tensors take more than SHARD_BYTES."""
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, entry in entries.items():
        size += entry.size
        if shards[-1] and size > SHARD_BYTES:
            shards.append({})
            size = entry.size
        shards[-1][name] = entry
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, entries)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard)
        weight_map |= dict.fromkeys(shard, file)
    total = sum(entry.size for entry in entries.values())
    write_settings(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_settings(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
