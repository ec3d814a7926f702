"""Where each parameter lies among the tensors of a Hugging Face model or a PEFT adapter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import SCORE, is_score
from trainer.models.family import Family, family_of
from trainer.models.parameters import ParamSpec
from trainer.models.targets import hub_path
from trainer.models.units import ModelSpec

HEAD = "lm_head.weight"


class HubTensor(NamedTuple):
    """A tensor on the hub: our parameters stacked along their first dimension, or its transpose."""

    params: tuple[ParamSpec, ...]
    transposed: bool = False
    expert: int | None = None  # set where it is only these rows of one expert's matrix
    rows: range = range(0)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.expert is not None:
            return len(self.rows), self.params[0].shape[-1]
        stacked = self.params[0].shape  # which may be a scalar's
        if len(self.params) > 1:
            stacked = (sum(param.shape[0] for param in self.params), *stacked[1:])
        return (*stacked[:-2], stacked[-1], stacked[-2]) if self.transposed else stacked


def model_family(model: ModelSpec) -> Family:
    assert model.architecture
    return family_of(model.architecture.family)


def _hub_name(family: Family, name: str) -> str:
    names = family.hub_names
    hub = family.hub_name
    if name == "head.weight":
        return HEAD
    if is_score(name):
        return SCORE
    if name.startswith("head.norm."):
        name = name.replace("head.norm", hub("head.norm"))
    elif name.startswith("layers."):
        _, layer, half, module, leaf = name.split(".")
        path = names.get(f"{half}.{module}") or f"{hub(half)}.{hub(module)}"
        name = f"{hub('layers')}.{layer}.{path}.{leaf}"
    return family.body_prefix + hub(name)


def token_tables(model: ModelSpec) -> dict[str, ParamSpec]:
    """The embedding and the head. A tied table is listed under both of its names."""
    embedding = model.params["embedding.weight"]
    head = {HEAD: model.params.get("head.weight", embedding)}
    if model.has_score_head:
        head = {SCORE: model.params[f"head.{SCORE}"]}
    return {_hub_name(model_family(model), embedding.name): embedding, **head}


def stacks_experts(names: Iterable[str]) -> bool:
    """Whether files hold the experts as `transformers` does in memory, and not one by one."""
    return any(name.endswith(".experts.down_proj") for name in names)


def _module_path(model: ModelSpec, param: ParamSpec) -> str:
    """The path in `transformers` of the projection or the stacked experts that hold a parameter."""
    return hub_path(model_family(model), param.name.rpartition(".")[0], stacked=param.is_expert)


def _one_by_one(model: ModelSpec, param: ParamSpec) -> dict[str, HubTensor]:
    module, gate, up, down = model_family(model).mixture_names
    layer, _, projection = _module_path(model, param).partition(".mlp.experts.")
    parts = [down] if projection == "down_proj" else [gate, up]
    rows = param.shape[1] // len(parts)
    return {
        f"{layer}.{module}.experts.{expert}.{part}.weight": HubTensor(
            (param,), False, expert, range(n * rows, (n + 1) * rows)
        )
        for expert in range(param.shape[0])
        for n, part in enumerate(parts)
    }


def hub_tensors(model: ModelSpec, stacked: bool = False) -> dict[str, HubTensor]:
    """The model's tensors without its adapters, under their names on the hub."""
    family = model_family(model)
    groups: dict[str, list[ParamSpec]] = defaultdict(list)
    for param in model.params.values():  # q, k and v come in the order of GPT-2's c_attn
        if not is_adapter(param.name):
            groups[_hub_name(family, param.name)].append(param)
    tensors: dict[str, HubTensor] = {}
    for name, params in groups.items():
        first = params[0]
        tensor = HubTensor(tuple(params), family.transposed and first.name.endswith("_proj.weight"))
        if first.is_expert:
            tensors |= (
                {_module_path(model, first): tensor} if stacked else _one_by_one(model, first)
            )
        elif name.endswith(".mlp.gate.weight") and not stacked:
            tensors[name.replace(".mlp.", f".{family.mixture_names[0]}.")] = tensor
        else:
            tensors[name] = tensor
    return tensors


def adapter_tensors(model: ModelSpec) -> dict[str, tuple[HubTensor, HubTensor]]:
    """Each adapter's two matrices. GPT-2's q, k and v share the first, and stack their seconds."""
    groups: dict[str, list[ParamSpec]] = defaultdict(list)
    for param in model.params.values():
        if is_adapter(param.name):
            groups[_module_path(model, param)].append(param)
    return {
        path: (HubTensor((first,)), HubTensor(tuple(seconds)))
        for path, (first, *seconds) in groups.items()
    }
