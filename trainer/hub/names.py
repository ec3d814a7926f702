"""Where each parameter lies among the tensors of a Hugging Face model or a PEFT adapter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trainer.models.blocks.residual import is_adapter
from trainer.models.family import Family, family_of
from trainer.models.parameters import ParamSpec
from trainer.models.targets import hub_path
from trainer.models.units import ModelSpec

HEAD = "lm_head.weight"
PEFT_PREFIX = "base_model.model."
_ADAPTER_LEAVES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class HubTensor(NamedTuple):
    """A tensor on the hub: our parameters stacked along their first dimension, or its transpose."""

    params: tuple[ParamSpec, ...]
    transposed: bool
    expert: int | None = None  # set where it is only these rows of one expert's matrix
    rows: range = range(0)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.expert is not None:
            return len(self.rows), self.params[0].shape[-1]
        stacked = (sum(param.shape[0] for param in self.params), *self.params[0].shape[1:])
        return stacked[::-1] if self.transposed else stacked


def model_family(model: ModelSpec) -> Family:
    assert model.architecture
    return family_of(model.architecture.family)


def _hub_name(family: Family, name: str) -> str:
    names = family.hub_names
    hub = family.hub_name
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


def stacks_experts(names: Iterable[str]) -> bool:
    """Whether files hold the experts as `transformers` does in memory, and not one by one."""
    return any(name.endswith(".experts.down_proj") for name in names)


def stack_name(model: ModelSpec, param: ParamSpec) -> str:
    """The name in `transformers` of the stacked experts that a parameter is, or adapts."""
    return hub_path(model_family(model), param.name.rpartition(".")[0], stacked=True)


def _one_by_one(model: ModelSpec, param: ParamSpec) -> dict[str, HubTensor]:
    module, gate, up, down = model_family(model).mixture_names
    layer, _, projection = stack_name(model, param).partition(".mlp.experts.")
    parts = [down] if projection == "down_proj" else [gate, up]
    rows = param.shape[1] // len(parts)
    return {
        f"{layer}.{module}.experts.{expert}.{part}.weight": HubTensor(
            (param,), False, expert, range(n * rows, (n + 1) * rows)
        )
        for expert in range(param.shape[0])
        for n, part in enumerate(parts)
    }


def hub_tensors(
    model: ModelSpec, adapters: bool = False, stacked: bool = False
) -> dict[str, HubTensor]:
    """The model's own tensors, or else those of its PEFT adapter, under their names there.

    The adapters of experts are left out, since PEFT lays those out in a way of its own.
    """
    family = model_family(model)
    groups: dict[str, list[ParamSpec]] = defaultdict(list)
    for param in model.params.values():  # q, k and v come in the order of GPT-2's c_attn
        if is_adapter(param.name) == adapters and not (adapters and param.is_expert):
            groups[_hub_name(family, param.name)].append(param)
    tensors: dict[str, HubTensor] = {}
    for name, params in groups.items():
        first = params[0]
        tensor = HubTensor(tuple(params), family.transposed and first.name.endswith("_proj.weight"))
        if first.is_expert:
            tensors |= {stack_name(model, first): tensor} if stacked else _one_by_one(model, first)
        elif name.endswith(".mlp.gate.weight") and not stacked:
            tensors[name.replace(".mlp.", f".{family.mixture_names[0]}.")] = tensor
        else:
            tensors[name] = tensor
    if adapters:
        return {PEFT_PREFIX + n: t for n, t in (tensors | trained_tables(model)).items()}
    return tensors
