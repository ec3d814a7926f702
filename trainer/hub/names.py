"""Where each parameter lies among the tensors of a Hugging Face model or a PEFT adapter."""

from collections import defaultdict
from typing import NamedTuple

from trainer.models.blocks.residual import is_adapter
from trainer.models.family import Family, family_of
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec

HEAD = "lm_head.weight"
_ADAPTER_LEAVES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class HubTensor(NamedTuple):
    """A tensor on the hub: our parameters stacked along their first dimension, or its transpose."""

    params: tuple[ParamSpec, ...]
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        stacked = (sum(param.shape[0] for param in self.params), *self.params[0].shape[1:])
        return stacked[::-1] if self.transposed else stacked


def model_family(model: ModelSpec) -> Family:
    assert model.architecture
    return family_of(model.architecture.family)


def _hub_name(family: Family, name: str) -> str:
    names, hub = family.hub_names, family.hub_name
    if name == "head.weight":
        return HEAD
    if name.startswith("head.norm."):
        name = name.replace("head.norm", hub("head.norm"))
    elif name.startswith("layers."):
        _, layer, half, module, leaf = name.split(".")
        path = names.get(f"{half}.{module}") or f"{hub(half)}.{hub(module)}"
        name = f"{hub('layers')}.{layer}.{path}.{_ADAPTER_LEAVES.get(leaf, leaf)}"
    return family.body_prefix + hub(name)


def trained_tables(model: ModelSpec) -> dict[str, HubTensor]:
    """The token tables that LoRA trains in full. A tied one is listed under both of its names."""
    embedding = model.params["embedding.weight"]
    tables = {_hub_name(model_family(model), embedding.name): embedding}
    tables[HEAD] = model.params.get("head.weight", embedding)
    return {name: HubTensor((table,), False) for name, table in tables.items() if table.trainable}


def hub_tensors(model: ModelSpec, adapters: bool = False) -> dict[str, HubTensor]:
    """The model's own tensors, or else those of its PEFT adapter, under their names there."""
    family = model_family(model)
    groups: dict[str, list[ParamSpec]] = defaultdict(list)
    for param in model.params.values():  # q, k and v come in the order of GPT-2's c_attn
        if is_adapter(param.name) == adapters:
            groups[_hub_name(family, param.name)].append(param)
    tensors = {
        name: HubTensor(
            tuple(params), family.transposed and params[0].name.endswith("_proj.weight")
        )
        for name, params in groups.items()
    }
    if adapters:
        return {f"base_model.model.{n}": t for n, t in (tensors | trained_tables(model)).items()}
    return tensors
