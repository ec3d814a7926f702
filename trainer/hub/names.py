"""Where each parameter lies among the tensors of a Hugging Face model or a PEFT adapter."""

from collections import defaultdict
from typing import NamedTuple

from trainer.models.architecture import Architecture
from trainer.models.native import is_adapter, lora_target
from trainer.models.units import ModelSpec, ParamSpec

HEAD = "lm_head.weight"
_GATED = {
    "embedding.weight": "embed_tokens.weight",
    "head.norm": "norm",
    "layers": "layers",
    "attention": "self_attn",
    "attention.norm": "input_layernorm",
    "mlp.norm": "post_attention_layernorm",
}
_GPT2 = {
    "embedding.weight": "wte.weight",
    "embedding.positions": "wpe.weight",
    "head.norm": "ln_f",
    "layers": "h",
    "attention": "attn",
    "attention.norm": "ln_1",
    "mlp.norm": "ln_2",
}
_ADAPTER_LEAVES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class Foreign(NamedTuple):
    """A tensor of theirs: our parameters stacked along their first dimension, maybe transposed."""

    params: tuple[ParamSpec, ...]
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        stacked = (sum(param.shape[0] for param in self.params), *self.params[0].shape[1:])
        return stacked[::-1] if self.transposed else stacked


def body_prefix(shape: Architecture) -> str:
    """What all names but the head's start with, in a model that was saved with its head."""
    return "model." if shape.gated else "transformer."


def _foreign_name(shape: Architecture, name: str) -> str:
    table, prefix = _GATED if shape.gated else _GPT2, body_prefix(shape)
    if name == "head.weight":
        return HEAD
    if name in table:
        return prefix + table[name]
    if name.startswith("head.norm."):
        return prefix + name.replace("head.norm", table["head.norm"])
    _, layer, half, module, leaf = name.split(".")
    path = table.get(f"{half}.{module}") or f"{table.get(half, half)}.{lora_target(shape, module)}"
    return f"{prefix}{table['layers']}.{layer}.{path}.{_ADAPTER_LEAVES.get(leaf, leaf)}"


def trained_tables(model: ModelSpec) -> dict[str, Foreign]:
    """The token tables that LoRA trains in full. A tied one is listed under both of its names."""
    shape = model.architecture
    assert shape
    embedding = model.params["embedding.weight"]
    tables = {_foreign_name(shape, embedding.name): embedding}
    tables[HEAD] = model.params.get("head.weight", embedding)
    return {name: Foreign((table,), False) for name, table in tables.items() if table.trainable}


def foreign_tensors(model: ModelSpec, adapters: bool = False) -> dict[str, Foreign]:
    """The model's own tensors, or else those of its PEFT adapter, under their names there."""
    shape = model.architecture
    assert shape
    groups: dict[str, list[ParamSpec]] = defaultdict(list)
    for param in model.params.values():  # q, k and v come in the order of GPT-2's c_attn
        if is_adapter(param.name) == adapters:
            groups[_foreign_name(shape, param.name)].append(param)
    if adapters:
        held = {name: Foreign(tuple(params), False) for name, params in groups.items()}
        return {f"base_model.model.{n}": t for n, t in (held | trained_tables(model)).items()}
    return {
        name: Foreign(tuple(params), not shape.gated and params[0].name.endswith("_proj.weight"))
        for name, params in groups.items()
    }
