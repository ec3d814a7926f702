"""Writes a LoRA adapter in PEFT's format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import LoraConfig
from trainer.hub.classifier import AUTO_CLASS
from trainer.hub.names import HubTensor
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.hub.usage import CAUSAL_LM, PEFT_VERSION, Usage
from trainer.hub.writing import Weights, lazy_tensor, write_settings
from trainer.models.native import lora_scale
from trainer.models.parameters import ParamSpec

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    """What LoRA has trained, by its paths in `transformers` and in the model's order.

    A first matrix is (rank, inputs) and a second (outputs, rank). Experts' matrices are stacked.
    """

    matrices: dict[str, tuple[HubTensor, HubTensor]]
    tables: dict[str, ParamSpec]  # the embedding's and the head's, whether trained or not
    transposed: bool  # whether the adapted weights are (inputs, outputs)
    has_short_names: bool = False  # whether the last part of a path is enough for PEFT
    library: str = "transformers"  # the module that defines the model's class

    @property
    def stacks(self) -> list[str]:
        return [path for path, (first, _) in self.matrices.items() if len(first.shape) == 3]

    @property
    def trained_tables(self) -> dict[str, ParamSpec]:
        return {path: table for path, table in self.tables.items() if table.trainable}


def write_adapter(
    folder: Path, adapter: Adapter, weights: Weights, lora: LoraConfig, usage: Usage
) -> dict[str, Any]:
    """Write the tensors and the settings, and return the settings."""
    settings = _settings(adapter, lora, usage)
    write_tensors(folder / "adapter_model.safetensors", _tensors(adapter, weights))
    write_settings(folder / "adapter_config.json", settings)
    return settings


def _settings(adapter: Adapter, lora: LoraConfig, usage: Usage) -> dict[str, Any]:
    stacks = adapter.stacks
    targets = [path for path in adapter.matrices if path not in stacks]
    if adapter.has_short_names and not any("." in name for name in lora.targets or ()):
        targets = list(dict.fromkeys(path.rpartition(".")[2] for path in targets))
    alpha = lora_scale(lora) * lora.rank if lora.alpha is None else float(lora.alpha)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": usage.base,
        "revision": usage.revision,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "fan_in_fan_out": adapter.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if tables := adapter.trained_tables:
        settings["modules_to_save"] = [path.split(".")[-2] for path in tables]
        if len({table.name for table in adapter.tables.values()}) == 1:
            settings["ensure_weight_tying"] = True
    if usage.model_class == AUTO_CLASS:
        settings["task_type"] = "SEQ_CLS"
    elif usage.model_class != CAUSAL_LM:
        # For CAUSAL_LM, peft would load a class in which the modules have other names.
        mapping = {"base_model_class": usage.model_class, "parent_library": adapter.library}
        settings |= {"task_type": None, "auto_mapping": mapping}
    if stacks:
        settings["target_parameters"] = stacks
    # A joined projection may have twice the rank. Its alpha grows alike, so the scale stays.
    factors = {path: adapter.matrices[path][0].shape[1] // lora.rank for path in stacks}
    if wider := {path: factor for path, factor in factors.items() if factor > 1}:
        for key, usual in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
            settings[key] = {path: settings[usual] * factor for path, factor in wider.items()}
    return settings


def _tensors(adapter: Adapter, weights: Weights) -> dict[str, LazyTensor]:
    """PEFT wraps a module once for each of its adapted stacks, so the first lies innermost."""
    owners = [path.rpartition(".")[0] for path in adapter.stacks]
    tensors = {}
    for path, matrices in adapter.matrices.items():
        first, second = (lazy_tensor(matrix, weights) for matrix in matrices)
        if len(first.shape) == 3:
            owner = owners.pop(0)
            path = owner + ".base_layer" * owners.count(owner)
            first, second = _unstacked(first, second)
        tensors[f"{path}.lora_A.weight"] = first
        tensors[f"{path}.lora_B.weight"] = second
    for path, table in adapter.trained_tables.items():
        tensors[path] = lazy_tensor(HubTensor((table,)), weights)
    return {_PREFIX + name: tensor for name, tensor in tensors.items()}


def _unstacked(first: LazyTensor, second: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """PEFT's first matrix goes expert by expert, and its second has the experts innermost."""
    experts, rank, inputs = first.shape
    outputs = second.shape[1]
    return (
        LazyTensor("F32", (experts * rank, inputs), lambda: first.make().flatten(0, 1)),
        LazyTensor(
            "F32", (outputs, rank * experts), lambda: second.make().permute(1, 2, 0).flatten(1)
        ),
    )
