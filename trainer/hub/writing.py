"""Writes a Hugging Face model or a PEFT adapter into a folder, one tensor at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import LoraConfig
from trainer.hub.exported_config import peft_settings
from trainer.hub.files import GENERATION, INDEX, WEIGHTS, WEIGHTS_KEY
from trainer.hub.names import (
    HEAD,
    PEFT_PREFIX,
    HubTensor,
    hub_tensors,
    model_family,
    stack_name,
    stacks_experts,
    trained_tables,
)
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.hub.usage import CAUSAL_LM
from trainer.models.parameters import NF4_BLOCK, ParamSpec, Shard
from trainer.models.units import ModelSpec

SHARD_BYTES = 5 * 10**9
_Weights = Callable[[ParamSpec, Shard], Tensor]


class StackAdapter(NamedTuple):
    """LoRA on one projection of all of a layer's experts."""

    first: LazyTensor  # (experts, rank, inputs)
    second: LazyTensor  # (experts, outputs, rank)


class NativeExport:
    """Gives a native family's parameters the names and forms that they have on the hub."""

    def __init__(self, model: ModelSpec) -> None:
        assert model.architecture
        self.model = model
        self.vocab = model.architecture.vocab
        self.model_class = CAUSAL_LM

    def unrounded_modules(self, rounded: set[str]) -> tuple[str, ...] | None:
        """What bitsandbytes must skip to round just these parameters, or None if it cannot.

        It rounds no experts, and takes GPT-2's q, k and v as one tensor.
        """
        params = [self.model.params[name] for name in rounded]
        if any(param.is_expert or param.numel % NF4_BLOCK for param in params):
            return None
        return (HEAD.removesuffix(".weight"),)

    def write_model(self, folder: Path, source: dict[str, Any], weights: _Weights) -> None:
        """`source` gives the settings and the tensors' names and types, as `record` does."""
        dtypes = source["dtypes"]
        tensors = hub_tensors(self.model, stacked=stacks_experts(dtypes))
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
        model = self.model
        family = model_family(self.model)
        adapted = (name.split(".")[-2] for name in model.params if name.endswith(".lora_b"))
        targets = list(dict.fromkeys(map(family.hub_name, adapted)))
        tables = trained_tables(model)
        tied = "head.weight" not in model.params
        settings = peft_settings(lora, base, revision, targets, family.transposed, [*tables], tied)
        tensors = {
            n: _lazy(t, "F32", weights) for n, t in hub_tensors(model, adapters=True).items()
        }
        if not (model.experts or any("." in name for name in lora.targets or ())):
            return settings, tensors
        # PEFT would take a short name, such as down_proj, for other projections of that name too.
        paths = (name.removeprefix(PEFT_PREFIX).partition(".lora_B") for name in tensors)
        settings["target_modules"] = [path for path, found, _ in paths if found]

        def lazy(name: str) -> LazyTensor:
            return _lazy(HubTensor((model.params[name],), False), "F32", weights)

        stacks = {
            stack_name(model, param): StackAdapter(lazy(name), lazy(name[:-1] + "b"))
            for name, param in model.params.items()
            if param.is_expert and name.endswith(".lora_a")
        }
        return with_stack_adapters(settings, tensors, stacks)


def with_stack_adapters(
    settings: dict[str, Any], tensors: dict[str, LazyTensor], stacks: dict[str, StackAdapter]
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Add the experts' adapters to a PEFT adapter. `stacks` must be in the model's order.

    PEFT wraps a module once for each of its adapted parameters, so the first lies innermost.
    """
    tensors = dict(tensors)
    modules = [path.rpartition(".")[0] for path in stacks]
    for n, (module, stack) in enumerate(zip(modules, stacks.values(), strict=True)):
        wrapper = PEFT_PREFIX + module + ".base_layer" * modules[n + 1 :].count(module)
        tensors[f"{wrapper}.lora_A.weight"], tensors[f"{wrapper}.lora_B.weight"] = _matrices(stack)
    if not stacks:
        return settings, tensors
    settings = settings | {"target_parameters": list(stacks)}
    # A joined projection may have twice the rank. Its alpha grows alike, so the scale stays.
    factors = {path: stack.first.shape[1] // settings["r"] for path, stack in stacks.items()}
    if wider := {path: factor for path, factor in factors.items() if factor > 1}:
        for key, usual in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
            settings[key] = {path: settings[usual] * factor for path, factor in wider.items()}
    return settings, tensors


def _matrices(stack: StackAdapter) -> tuple[LazyTensor, LazyTensor]:
    """PEFT's first matrix goes expert by expert, and its second has the experts innermost."""
    first, second = stack
    (experts, rank, inputs) = first.shape
    outputs = second.shape[1]
    return (
        LazyTensor("F32", (experts * rank, inputs), lambda: first.make().flatten(0, 1)),
        LazyTensor(
            "F32", (outputs, rank * experts), lambda: second.make().permute(1, 2, 0).flatten(1)
        ),
    )


def write_model_files(folder: Path, source: dict[str, Any], tensors: dict[str, LazyTensor]) -> None:
    # The weights are written under their usual names, whatever the published ones were.
    settings = {key: value for key, value in source["config"].items() if key != WEIGHTS_KEY}
    write_settings(folder / "config.json", settings)
    if source["generation_config"] is not None:
        write_settings(folder / GENERATION, source["generation_config"])
    write_shards(folder, tensors)


def write_adapter(folder: Path, settings: dict[str, Any], tensors: dict[str, LazyTensor]) -> None:
    write_tensors(folder / "adapter_model.safetensors", tensors)
    write_settings(folder / "adapter_config.json", settings)


def _lazy(tensor: HubTensor, dtype: str, weights: _Weights) -> LazyTensor:
    def make() -> Tensor:
        if tensor.expert is not None:
            matrix = weights(tensor.params[0], Shard(0, tensor.expert, tensor.expert + 1))[0]
            return matrix[tensor.rows.start : tensor.rows.stop]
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
