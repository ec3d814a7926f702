"""Divides the library's model into units, and says which parameters each holds and trains."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN
from transformers.pytorch_utils import Conv1D

from trainer.backends.transformers.dtypes import listed_for_fp32
from trainer.backends.transformers.matrices import ROUTER, matrices_in
from trainer.backends.transformers.mixtures import Mixture, mixtures_in
from trainer.backends.transformers.probe import ProbeResult
from trainer.backends.transformers.skeleton import layer_kinds, layers_of, stored_tensors
from trainer.config.schema import LoraConfig
from trainer.models.blocks.block import UnitKind
from trainer.models.blocks.experts import stacked
from trainer.models.blocks.library import LibraryBlock, LibraryModel
from trainer.models.blocks.score import is_score
from trainer.models.native import check_also_train
from trainer.models.parameters import ParamSpec
from trainer.models.targets import Targets
from trainer.models.units import UnitSpec

# How the library names the weights of maps, experts and embeddings.
_MAP = re.compile(r"weight|(proj|fn|embedding)$|^[wv]\d$")
# peft knows the names of an expert's maps for the models whose files are read like these two's.
_EXPERT_NAMES = {"mixtral": ("w1", "w3", "w2"), "qwen2_moe": ("gate_proj", "up_proj", "down_proj")}


def unit_specs(model: Any, outline: ProbeResult, lora: LoraConfig | None = None) -> list[UnitSpec]:
    """The units, as yet without costs. Parameters keep the names that the library gives them.

    `model` is a skeleton in the run's precision.
    """
    lora = lora or LoraConfig()
    layers = layers_of(model)
    stored = {path: (name, tensor) for path, name, tensor in stored_tensors(model)}
    prefix = _layers_path(model)
    tables = dict(zip(("embedding", "head"), outline.model.tables, strict=True))
    check_also_train(lora)
    also_trained = {tables[name] for name in lora.also_train or ()}
    packed = quantized_names(model) if lora.quantize != "none" else set()

    def param(name: str, tensor: Tensor) -> ParamSpec:
        dtype = _own_dtype(tensor, model.config.dtype)
        if not isinstance(tensor, nn.Parameter):
            return ParamSpec(name, tuple(tensor.shape), "zeros", trainable=False, dtype=dtype)
        trains = (name in also_trained or is_score(name)) if lora.rank else tensor.requires_grad
        init: Any = "normal" if tensor.dim() > 1 else "ones"
        spec = ParamSpec(name, tuple(tensor.shape), init, trainable=trains, dtype=dtype)
        spec = replace(spec, elementwise=not _is_map(model, name))
        if spec.elementwise or not name.startswith(f"{prefix}."):
            return spec
        return replace(spec, matrices=matrices_in(layers, name.removeprefix(f"{prefix}.")))

    def unit(name: str, kind: UnitKind, params: list[ParamSpec], variant: int = 0) -> UnitSpec:
        own = tuple({p.name: p for p in params}.values())
        local = (replace(p, name=p.name.removeprefix(f"{prefix}.{name[7:]}.")) for p in own)
        return UnitSpec(name, LibraryBlock(kind, outline.model, variant, tuple(local)), own)

    units = []
    kinds = layer_kinds(model)
    by_layer: dict[str, list[ParamSpec]] = {str(index): [] for index in range(len(layers))}
    for path in (path for path in stored if path.startswith(f"{prefix}.")):
        by_layer[path.removeprefix(f"{prefix}.").split(".")[0]].append(param(*stored[path]))
    own_mixtures = _own_mixtures(model, outline.model)
    ranks = {}
    if lora.rank:
        ranks = _targets(model, outline, own_mixtures).adapted(lora)
    for index, mixtures in enumerate(own_mixtures):
        layer = layers[index]
        start = f"{prefix}.{index}"
        stacks = {f"{start}.{m.path}.{name}" for m in mixtures for name in m.stacks}
        params = [replace(p, quantized=p.name in packed) for p in by_layer[str(index)]]
        params = [
            replace(p, split_dim=0, split_axis="ep") if p.name in stacks else p for p in params
        ]
        biases = {f"{start}.{path}" for path in outline.model.routing_biases}
        if model.config.dtype != torch.float32:  # bf16 would round a bias's steps away
            params = [replace(p, dtype="float32") if p.name in biases else p for p in params]
        params += _adapters(layer, mixtures, start, ranks)
        units.append(unit(f"layers.{index}", "layer", params, kinds.index(kinds[index])))
    first, last = ([param(*stored[n]) for n in used] for used in (outline.before, outline.after))
    return [unit("embedding", "embedding", first), *units, unit("head", "head", last)]


def _own_dtype(tensor: Tensor, usual: torch.dtype) -> str | None:
    """The type of a tensor that does not follow the model's. No weight is held below that."""
    is_rounded_weight = isinstance(tensor, nn.Parameter) and tensor.dtype == torch.bfloat16
    if tensor.dtype == usual or is_rounded_weight:
        return None
    return str(tensor.dtype).removeprefix("torch.")


def _is_map(model: nn.Module, path: str) -> bool:
    """The number of dimensions does not tell: a norm may have a gain for each head, for one."""
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    if isinstance(module, nn.Linear | nn.Embedding):
        return name == "weight"
    return bool(_MAP.search(name)) and "Norm" not in type(module).__name__


def _own_mixtures(model: Any, how: LibraryModel) -> list[list[Mixture]]:
    return [mixtures * how.own_experts for mixtures in mixtures_in(model, layers_of(model))]


def _linear_maps(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """A Mamba mixer's fused kernel reads some weights past their modules, so those are left out."""
    for path, module in layer.named_modules():
        owner, _, name = path.rpartition(".")
        mixer = "D" in layer.get_submodule(owner)._parameters and name != "in_proj"
        if isinstance(module, nn.Linear | Conv1D) and not mixer:
            yield path, module


def quantized_names(model: Any) -> set[str]:
    """The weights that `lora.quantize` holds in 4 bits, whatever the skeleton's type."""
    prefix = _layers_path(model)
    layers = enumerate(layers_of(model))
    names = {f"{prefix}.{index}.{path}" for index, layer in layers for path in _quantizable(layer)}
    return names - listed_for_fp32(model)


def _layers_path(model: Any) -> str:
    layers = layers_of(model)
    return next(path for path, module in model.named_modules() if module is layers)


def _quantizable(layer: nn.Module) -> list[str]:
    """The weights of the linear maps and of the experts, but not of routers."""
    paths = [f"{path}.weight" for path, _ in _linear_maps(layer)]
    paths += [path for path, p in layer.named_parameters() if p.dim() == 3 and "experts" in path]
    return [path for path in paths if not ROUTER.search(path)]


def _projections(layer: nn.Module, mixtures: list[Mixture]) -> Iterator[tuple[str, Tensor, bool]]:
    """What LoRA can adapt: its path, its weight, and whether that is stored transposed.

    A router returns more than its product, and an expert that is a module may get no token.
    """
    for path, module in _linear_maps(layer):
        if not ("router" in path.rpartition(".")[2] or ".experts." in f".{path}"):
            yield path, module.weight, isinstance(module, Conv1D)
    for mixture in mixtures:
        for name in mixture.projections:
            experts = mixture.experts
            yield f"{mixture.path}.{name}", getattr(experts, name), experts.is_transposed


def _targets(model: Any, outline: ProbeResult, mixtures: list[list[Mixture]]) -> Targets:
    """A vision tower is no part of them: text gives its adapters no gradient."""
    prefix = _layers_path(model)
    outside = {*outline.before, *outline.after}
    maps = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and (path.startswith(f"{prefix}.") or f"{path}.weight" in outside)
    ]
    stacks = [
        f"{prefix}.{path}"
        for path, param in layers_of(model).named_parameters()
        if param.dim() == 3 and ".experts." in path
    ]
    usable = {
        f"{prefix}.{index}.{path}"
        for index, layer in enumerate(layers_of(model))
        for path, _, _ in _projections(layer, mixtures[index])
    }
    kind = model.config.model_type
    expert_names = _EXPERT_NAMES.get(_MODEL_TO_CONVERSION_PATTERN.get(kind, kind), ())
    return Targets(kind, maps, stacks, expert_names, {*maps, *stacks} - usable)


def _adapters(
    layer: nn.Module, mixtures: list[Mixture], prefix: str, ranks: dict[str, int]
) -> Iterator[ParamSpec]:
    for path, weight, flipped in _projections(layer, mixtures) if ranks else ():
        name = f"{prefix}.{path}"
        if rank := ranks.get(name):
            # `lora_b @ lora_a` has the weight's shape, even where that is transposed.
            *experts, rows, columns = weight.shape
            a = ParamSpec(f"{name}.lora_a", (rank, columns), "zeros" if flipped else "uniform")
            b = ParamSpec(f"{name}.lora_b", (rows, rank), "normal" if flipped else "zeros")
            yield from (stacked(each, *experts) if experts else each for each in (a, b))
