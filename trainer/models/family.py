"""What a native family says about its models. Each file of `families/` defines one."""

import importlib
import math
import pkgutil
import re
from dataclasses import replace
from typing import Any, ClassVar, Literal

from trainer.config.keys import either
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models import families
from trainer.models.architecture import Architecture
from trainer.models.blocks.attention import AttentionBlock
from trainer.models.blocks.experts import ExpertsBlock
from trainer.models.blocks.mlp import MlpBlock
from trainer.models.blocks.residual import Adapters, ResidualBlock, ResidualStream
from trainer.models.settings import Settings


class Family:
    """A family's file is named after its `model_type`, and calls its instance `FAMILY`."""

    model_class: ClassVar[str]  # in transformers
    defaults: ClassVar[dict[str, Any]]  # what transformers assumes where config.json is silent
    aliases: ClassVar[dict[str, str]] = {}  # other spellings of config.json's keys
    attention_dropout_key: ClassVar[str] = "attention_dropout"
    body_prefix: ClassVar[str]  # with which all tensors' names but the head's start
    hub_names: ClassVar[dict[str, str]]  # for those parts of our names that differ there
    transposed: ClassVar[bool] = False  # whether the hub stores projections as (inputs, outputs)
    scaled_by_depth: ClassVar[tuple[str, ...]] = ()  # transformers starts these √(2 layers) smaller
    norm: ClassVar[Literal["rms", "layer"]]
    activation: ClassVar[Literal["swiglu", "gelu"]]
    # For a mixture: its module on the hub, and an expert's gate, up and down projections there.
    mixture_names: ClassVar[tuple[str, ...]] = ()

    @property
    def classifier_class(self) -> str:
        """The class in transformers that has a score head."""
        return re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", self.model_class)

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        """Complete the architecture that the `model` keys give, or refuse it."""
        raise NotImplementedError

    def read(self, settings: Settings, model: ModelConfig) -> Architecture:
        """Read config.json, and refuse whatever would be computed differently here."""
        raise NotImplementedError

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        """The family's own keys of config.json, as old and new versions of transformers read."""
        raise NotImplementedError

    def attention(self, architecture: Architecture, stream: ResidualStream) -> AttentionBlock:
        a = architecture
        sizes = a.heads, a.kv_heads, a.head_dim, a.qkv_bias, a.out_bias
        return AttentionBlock(stream, Adapters(), *sizes, score_dropout=a.attention_dropout)

    def layers(
        self, architecture: Architecture, stream: ResidualStream
    ) -> list[list[ResidualBlock]]:
        mlp = MlpBlock(stream, Adapters(), architecture.mlp, architecture.mlp_bias, self.activation)
        a = architecture
        attention = self.attention(architecture, stream)
        sizes = a.experts, a.experts_per_token, a.expert_mlp, a.normalize_choices
        sparse = ExpertsBlock(stream, Adapters(), *sizes) if a.experts else mlp
        return [[attention, mlp if n in a.dense_layers else sparse] for n in range(a.layers)]

    def hub_name(self, name: str) -> str:
        """The name by which the hub, PEFT and `lora.targets` know a part of the model."""
        return self.hub_names.get(name, name)


def family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def family_of(name: str) -> Family:
    if name not in family_names():
        raise InputError(
            f"model.family={name} is unknown. Use model.family={either(family_names())}."
        )
    return importlib.import_module(f"{families.__name__}.{name}").FAMILY


def configured_architecture(model: ModelConfig, seq_len: int) -> Architecture:
    """The architecture of a built-in model, whose weights are random."""
    if not (model.layers and model.hidden and model.heads and model.vocab):
        raise InputError("Set model.layers, model.hidden, model.heads and model.vocab above 0.")
    given = Architecture(
        family=(model.family or "llama").lower(),
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=model.kv_heads or model.heads,
        head_dim=model.head_dim or model.hidden // model.heads,
        mlp=model.mlp or 0,
        vocab=model.vocab,
        tie_embeddings=bool(model.tie_embeddings),
        dropout=model.dropout or 0.0,
        attention_dropout=model.attention_dropout,
        rope_theta=model.rope_theta or Architecture.rope_theta,
        norm_eps=model.norm_eps or Architecture.norm_eps,
        init_std=model.init_std or Architecture.init_std,
        attention=model.attention,
    )
    architecture = family_of(given.family).configured(given, model, seq_len)
    if model.sliding_window != architecture.sliding_window:
        raise InputError(
            f"model.sliding_window={model.sliding_window} does not apply to {given.family}, whose "
            "attention has no window. Leave it out, or use model.family=mistral."
        )
    for name in () if architecture.experts else ("experts", "experts_per_token", "expert_mlp"):
        if value := getattr(model, name):
            raise InputError(
                f"model.{name}={value} does not apply to {given.family}, which has no experts. "
                "Leave it out, or use model.family=qwen3_moe or mixtral."
            )
    return architecture


def with_experts(given: Architecture, model: ModelConfig, defaults: dict[str, Any]) -> Architecture:
    """Give a built-in model the experts that its keys ask for, or else its family's."""
    experts = model.experts or defaults["num_local_experts"]
    chosen = model.experts_per_token or min(experts, defaults["num_experts_per_tok"])
    if chosen > experts:
        raise InputError(
            f"model.experts_per_token={chosen} is more than model.experts={experts}. "
            f"Use model.experts_per_token={experts} or fewer."
        )
    return replace(
        given,
        experts=experts,
        experts_per_token=chosen,
        expert_mlp=model.expert_mlp or given.mlp,
        router_loss=defaults["router_aux_loss_coef"],
    )


def require_whole_heads(given: Architecture, step: int, sizes: str) -> None:
    if given.hidden % step:
        raise InputError(
            f"model.hidden={given.hidden} does not give model.heads={given.heads} heads of {sizes} "
            f"size. Use a multiple of {step}, such as "
            f"model.hidden={math.ceil(given.hidden / step) * step}."
        )
