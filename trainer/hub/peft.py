"""Writes and reads a LoRA adapter in PEFT's format."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.hub.adapter import ADAPTER_WEIGHTS, FIRST_MATRIX, PREFIX, PublishedAdapter
from trainer.hub.classifier import AUTO_CLASS
from trainer.hub.files import ADAPTER
from trainer.hub.names import HubTensor
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.hub.usage import CAUSAL_LM, PEFT_VERSION, Usage
from trainer.hub.weights import tensors_in
from trainer.hub.writing import Weights, lazy_tensor, write_settings
from trainer.models.native import lora_scale
from trainer.models.parameters import ParamSpec, Shard

_TYING = "ensure_weight_tying"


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
    write_tensors(folder / ADAPTER_WEIGHTS, _tensors(adapter, weights))
    write_settings(folder / ADAPTER, settings)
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
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "fan_in_fan_out": adapter.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if tables := adapter.trained_tables:
        settings["modules_to_save"] = [path.split(".")[-2] for path in tables]
        if len({table.name for table in adapter.tables.values()}) == 1:
            settings[_TYING] = True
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


def _named_matrices(adapter: Adapter) -> Iterator[tuple[str, HubTensor]]:
    """PEFT wraps a module once for each of its adapted stacks, so the first lies innermost."""
    owners = [path.rpartition(".")[0] for path in adapter.stacks]
    for path, (first, second) in adapter.matrices.items():
        if len(first.shape) == 3:
            owner = owners.pop(0)
            path = owner + ".base_layer" * owners.count(owner)
        yield f"{path}{FIRST_MATRIX}", first
        yield f"{path}.lora_B.weight", second


def _tensors(adapter: Adapter, weights: Weights) -> dict[str, LazyTensor]:
    tables = {path: HubTensor((table,)) for path, table in adapter.trained_tables.items()}
    return {
        PREFIX + name: _unstacked(name, lazy_tensor(tensor, weights))
        for name, tensor in (*_named_matrices(adapter), *tables.items())
    }


def _file_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """PEFT's first matrix goes expert by expert, and its second has the experts innermost."""
    if len(shape) < 3:
        return shape
    experts, rows, columns = shape
    return (experts * rows, columns) if name.endswith(FIRST_MATRIX) else (rows, columns * experts)


def _unstacked(name: str, tensor: LazyTensor) -> LazyTensor:
    if len(tensor.shape) < 3:
        return tensor
    shape = _file_shape(name, tensor.shape)
    order = (0, 1, 2) if name.endswith(FIRST_MATRIX) else (1, 2, 0)
    return LazyTensor("F32", shape, lambda: tensor.make().permute(order).reshape(shape))


def _stacked(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) < 3 or name.endswith(FIRST_MATRIX):
        return values.reshape(shape)
    experts, rows, columns = shape
    return values.reshape(rows, columns, experts).permute(2, 0, 1)


class AdapterWeights:
    """A published adapter's tensors, by the model's parameters. `adapter` is what the run trains.

    The file must hold just those matrices. A token table that it lacks is the base's.
    """

    def __init__(self, published: PublishedAdapter, adapter: Adapter) -> None:
        self._published = published
        tensors = tensors_in(published.weights_file)
        self._tensors = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
        wanted = dict(_named_matrices(adapter))
        for path, table in adapter.trained_tables.items():
            if path in self._tensors:
                wanted[path] = HubTensor((table,))
        self._check(wanted)
        self._check_tied(adapter.tables)
        self._places = {p.name: (name, each) for name, each in wanted.items() for p in each.params}

    def _check(self, wanted: dict[str, HubTensor]) -> None:
        if unused := [name for name in self._tensors if name not in wanted]:
            beyond = "beyond this run's lora.targets and lora.also_train"
            raise self._published.refusal(f"holds {unused[0]}, {beyond}")
        for name, tensor in wanted.items():
            shape = _file_shape(name, tensor.shape)
            found = self._tensors.get(name)
            if not found or found.shape != shape:
                has = f"has {name} of shape {list(found.shape)}" if found else f"lacks {name}"
                raise InputError(
                    f"{self._published.shown} {has}, where this run needs {list(shape)}. Leave "
                    "lora.targets out, and use the base and the vocabulary that it was trained on."
                )

    def _check_tied(self, tables: dict[str, ParamSpec]) -> None:
        """peft unties a table that it trains, unless it is told not to."""
        held = [self._tensors[path].make() for path in tables if path in self._tensors]
        if not held or len({table.name for table in tables.values()}) > 1:
            return
        is_complete = len(held) == len(tables) or self._published.settings.get(_TYING)
        if not (is_complete and held[0].equal(held[-1])):
            raise self._published.refusal("has untied the embedding and the head of its base")

    def holds(self, param: ParamSpec) -> bool:
        return param.name in self._places

    def __call__(self, param: ParamSpec, shard: Shard) -> Tensor:
        name, tensor = self._places[param.name]
        values = _stacked(name, self._tensors[name].make(), tensor.shape)
        values = values.mT if tensor.transposed else values
        parts = values.split([each.shape[0] for each in tensor.params])
        part = parts[[each.name for each in tensor.params].index(param.name)]
        return part[shard.index(param.shape)].float().contiguous()
