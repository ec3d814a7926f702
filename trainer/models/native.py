"""The built-in families as units, with the table that says how tp shards them."""

from dataclasses import replace
from typing import Literal, NamedTuple

from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.units import ModelSpec, ParamSpec, UnitKind, UnitSpec

_MODULES = "trainer.nn.transformer"
_GPT2_NAMES = {"o_proj": "c_proj", "up_proj": "c_fc", "down_proj": "c_proj"}


class Projection(NamedTuple):
    """A linear map. tp divides a column projection's outputs, and a row projection's inputs."""

    name: str
    inputs: int
    outputs: int
    split: Literal["column", "row"]
    step: int
    bias: bool


def projections(shape: Architecture, kind: UnitKind) -> list[Projection]:
    """The sharding table. Token tables are divided by vocabulary; all else is replicated."""
    hidden, head = shape.hidden, shape.head_dim
    if kind == "attention":
        return [
            Projection("q_proj", hidden, shape.heads * head, "column", head, shape.qkv_bias),
            Projection("k_proj", hidden, shape.kv_heads * head, "column", head, shape.qkv_bias),
            Projection("v_proj", hidden, shape.kv_heads * head, "column", head, shape.qkv_bias),
            Projection("o_proj", shape.heads * head, hidden, "row", head, shape.out_bias),
        ]
    widening = ["gate_proj", "up_proj"] if shape.gated else ["up_proj"]
    return [
        *(Projection(name, hidden, shape.mlp, "column", 1, shape.mlp_bias) for name in widening),
        Projection("down_proj", shape.mlp, hidden, "row", 1, shape.mlp_bias),
    ]


def lora_target(shape: Architecture, projection: str) -> str:
    """The name that `lora.targets` and PEFT know a projection by."""
    return projection if shape.gated else _GPT2_NAMES.get(projection, "c_attn")


def lora_input(shape: Architecture, projection: str) -> str:
    """Whose `lora_a` a projection reads: GPT-2's q, k and v are one matrix to PEFT."""
    return "c_attn" if lora_target(shape, projection) == "c_attn" else projection


def lora_scale(lora: LoraConfig) -> float:
    return 2.0 if lora.alpha is None or not lora.rank else lora.alpha / lora.rank


def lora_targets(shape: Architecture, lora: LoraConfig) -> list[str]:
    table = projections(shape, "attention") + projections(shape, "mlp")
    known = list(dict.fromkeys(lora_target(shape, row.name) for row in table))
    if not lora.rank:
        return []
    if lora.targets is None:
        return known
    if not lora.targets or set(lora.targets) - set(known):
        raise InputError(
            f"lora.targets=[{','.join(lora.targets)}] does not name projections of "
            f"{shape.family}. Choose among lora.targets=[{','.join(known)}]."
        )
    return [name for name in known if name in lora.targets]


def _norm(shape: Architecture, unit: str) -> list[ParamSpec]:
    weight = ParamSpec(f"{unit}.norm.weight", (shape.hidden,), "ones", sees_all_features=True)
    bias = replace(weight, name=f"{unit}.norm.bias", init="zeros")
    return [weight] if shape.gated else [weight, bias]


def _half(shape: Architecture, lora: LoraConfig, layer: int, kind: UnitKind, seq: int) -> UnitSpec:
    unit, targets = f"layers.{layer}.{kind}", lora_targets(shape, lora)
    params = _norm(shape, unit)
    flops = 0.0
    for row in projections(shape, kind):
        name, column = f"{unit}.{row.name}", row.split == "column"
        out_dim, in_dim = (0, None) if column else (None, 1)
        size = (row.outputs, row.inputs)
        params.append(ParamSpec(f"{name}.weight", size, "normal", 0 if column else 1, row.step))
        flops += 2 * row.inputs * row.outputs
        if row.bias:
            params.append(
                ParamSpec(f"{name}.bias", size[:1], "zeros", out_dim, row.step, not column)
            )
        if lora_target(shape, row.name) in targets:
            a = f"{unit}.{lora_input(shape, row.name)}.lora_a"
            params.append(ParamSpec(a, (lora.rank, row.inputs), "uniform", in_dim, row.step))
            b = f"{name}.lora_b"
            params.append(ParamSpec(b, (row.outputs, lora.rank), "zeros", out_dim, row.step))
    if kind == "attention":
        flops += 4 * seq * shape.heads * shape.head_dim
        if shape.qk_norm:
            params += [
                ParamSpec(f"{unit}.{x}_norm.weight", (shape.head_dim,), "ones") for x in "qk"
            ]
    factory = f"{_MODULES}.{'Attention' if kind == 'attention' else 'Mlp'}"
    return UnitSpec(unit, kind, factory, tuple(dict.fromkeys(params)), kind, flops)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def transformer_spec(kind: str, shape: Architecture, lora: LoraConfig, seq_len: int) -> ModelSpec:
    if shape.positions and seq_len > shape.positions:
        raise InputError(
            f"data.seq_len={seq_len} is more than the model's {shape.positions} learned "
            f"positions. Use data.seq_len={shape.positions} or less."
        )
    tokens = ParamSpec("embedding.weight", (shape.vocab, shape.hidden), split_dim=0)
    first = [tokens]
    if shape.positions:
        size = (shape.positions, shape.hidden)
        first.append(ParamSpec("embedding.positions", size, sees_all_features=True))
    last = (
        *_norm(shape, "head"),
        tokens if shape.tie_embeddings else replace(tokens, name="head.weight"),
    )
    halves: tuple[UnitKind, ...] = ("attention", "mlp")
    units = [
        UnitSpec("embedding", "embedding", f"{_MODULES}.Embedding", tuple(first), "embedding"),
        *(_half(shape, lora, n, half, seq_len) for n in range(shape.layers) for half in halves),
        UnitSpec("head", "head", f"{_MODULES}.Head", last, "head", 2.0 * tokens.numel),
    ]
    tables = {"embedding": tokens.name, "head": last[-1].name}
    if set(lora.also_train) - set(tables):
        raise InputError(
            f"lora.also_train=[{','.join(lora.also_train)}] names something other than the token "
            "tables. Choose among lora.also_train=[embedding,head]."
        )
    if lora.rank:
        in_full = {tables[name] for name in lora.also_train}

        def frozen_unless_trained(param: ParamSpec) -> ParamSpec:
            return replace(param, trainable=is_adapter(param.name) or param.name in in_full)

        units = [replace(u, params=tuple(map(frozen_unless_trained, u.params))) for u in units]
    return ModelSpec(kind, tuple(units), shape.hidden, shape.vocab, shape)
