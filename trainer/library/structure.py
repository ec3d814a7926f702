"""Divides the library's model into units, and says which parameters each holds and trains."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.config.keys import show
from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.library.probe import Outline
from trainer.library.skeleton import layer_kinds, layers_of, stored_tensors
from trainer.models.blocks.block import UnitKind
from trainer.models.blocks.library import LibraryBlock
from trainer.models.native import check_also_train
from trainer.models.parameters import ParamSpec
from trainer.models.units import UnitSpec


def unit_specs(model: Any, outline: Outline, lora: LoraConfig | None = None) -> list[UnitSpec]:
    """The units, as yet without costs. Parameters keep the names that the library gives them."""
    lora, layers = lora or LoraConfig(), layers_of(model)
    stored = {path: (name, tensor) for path, name, tensor in stored_tensors(model)}
    prefix = next(path for path, module in model.named_modules() if module is layers)
    tables = dict(zip(("embedding", "head"), outline.model.tables, strict=True))
    check_also_train(lora)
    also_trained = {tables[name] for name in lora.also_train}

    def param(name: str, tensor: Tensor) -> ParamSpec:
        if not isinstance(tensor, nn.Parameter):
            dtype = str(tensor.dtype).removeprefix("torch.")
            return ParamSpec(name, tuple(tensor.shape), "zeros", trainable=False, dtype=dtype)
        trains = name in also_trained if lora.rank else tensor.requires_grad
        init: Any = "normal" if tensor.dim() > 1 else "ones"
        return ParamSpec(name, tuple(tensor.shape), init, trainable=trains)

    def unit(name: str, kind: UnitKind, params: list[ParamSpec], variant: int = 0) -> UnitSpec:
        own = tuple({p.name: p for p in params}.values())
        local = (replace(p, name=p.name.removeprefix(f"{prefix}.{name[7:]}.")) for p in own)
        return UnitSpec(name, LibraryBlock(kind, outline.model, variant, tuple(local)), own)

    units, kinds = [], layer_kinds(model)
    by_layer: dict[str, list[ParamSpec]] = {str(index): [] for index in range(len(layers))}
    for path in (path for path in stored if path.startswith(f"{prefix}.")):
        by_layer[path.removeprefix(f"{prefix}.").split(".")[0]].append(param(*stored[path]))
    for index, layer in enumerate(layers):
        params = by_layer[str(index)] + list(_adapters(layer, f"{prefix}.{index}", lora))
        units.append(unit(f"layers.{index}", "layer", params, kinds.index(kinds[index])))
    first, last = ([param(*stored[n]) for n in used] for used in (outline.before, outline.after))
    return [unit("embedding", "embedding", first), *units, unit("head", "head", last)]


def _projections(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """The linear maps that LoRA can adapt.

    A router returns more than its product, a Mamba mixer's fused kernel reads some weights past
    their modules, and an expert may get no token.
    """
    for path, module in layer.named_modules():
        owner, _, name = path.rpartition(".")
        mixer = "D" in layer.get_submodule(owner)._parameters and name != "in_proj"
        routed = "router" in name or ".experts." in f".{path}"
        if isinstance(module, nn.Linear | Conv1D) and not (mixer or routed):
            yield path, module


def _adapters(layer: nn.Module, prefix: str, lora: LoraConfig) -> Iterator[ParamSpec]:
    for path, module in _projections(layer) if lora.rank else ():
        if lora.targets is None or path.rpartition(".")[2] in lora.targets:
            # `lora_b @ lora_a` has the weight's shape, and a Conv1D stores its weight transposed.
            (rows, columns), name = module.weight.shape, f"{prefix}.{path}"
            plain = isinstance(module, nn.Linear)
            yield ParamSpec(f"{name}.lora_a", (lora.rank, columns), "uniform" if plain else "zeros")
            yield ParamSpec(f"{name}.lora_b", (rows, lora.rank), "zeros" if plain else "normal")


def check_targets(model: Any, lora: LoraConfig) -> None:
    paths = (path for layer in layers_of(model) for path, _ in _projections(layer))
    known = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    if lora.targets is not None and not (lora.targets and set(lora.targets) <= set(known)):
        raise InputError(
            f"lora.targets={show(lora.targets)} does not name projections of "
            f"{model.config.model_type}. Choose among lora.targets={show(known)}."
        )
