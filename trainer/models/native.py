"""Assembles the units of a native family's model, with LoRA where it is asked for."""

from collections import Counter
from dataclasses import replace
from functools import cache

from trainer.config.keys import show
from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.blocks.experts import ExpertsBlock
from trainer.models.blocks.residual import Adapters, ResidualBlock, ResidualStream
from trainer.models.blocks.score import ScoreBlock
from trainer.models.blocks.vocabulary import EmbeddingBlock, HeadBlock
from trainer.models.family import family_of
from trainer.models.targets import Targets, hub_path
from trainer.models.units import ModelSpec, UnitSpec


def lora_scale(lora: LoraConfig) -> float:
    return 2.0 if lora.alpha is None or not lora.rank else lora.alpha / lora.rank


def _adapted(
    layers: list[list[ResidualBlock]], name: str, lora: LoraConfig
) -> list[list[ResidualBlock]]:
    family = family_of(name)
    maps: list[str] = []
    stacks: list[str] = []

    def paths(layer: int, block: ResidualBlock) -> dict[str, str]:
        unit = f"layers.{layer}.{block.kind}"
        stacked = isinstance(block, ExpertsBlock)
        return {p.name: hub_path(family, f"{unit}.{p.name}", stacked) for p in block.projections}

    for n, layer in enumerate(layers):
        for block in layer:
            (stacks if isinstance(block, ExpertsBlock) else maps).extend(paths(n, block).values())
    ranks = Targets(name, maps, stacks, family.mixture_names[1:]).adapted(lora)

    @cache  # equal layers share their blocks, and so what those have worked out
    def with_adapters(block: ResidualBlock, adapters: Adapters) -> ResidualBlock:
        return replace(block, adapters=adapters)

    def adapted(layer: int, block: ResidualBlock) -> ResidualBlock:
        own = {ours: path for ours, path in paths(layer, block).items() if path in ranks}
        uses = Counter(own.values())
        targets = tuple(
            (ours, family.hub_name(ours) if uses[path] > 1 else ours) for ours, path in own.items()
        )
        doubled = tuple(ours for ours, path in own.items() if ranks[path] > lora.rank)
        adapters = Adapters(lora.rank, lora_scale(lora), targets, doubled, lora.dropout)
        return with_adapters(block, adapters)

    return [[adapted(n, block) for block in layer] for n, layer in enumerate(layers)]


def check_also_train(lora: LoraConfig) -> None:
    if not set(lora.also_train or ()) <= {"embedding", "head"}:
        raise InputError(
            f"lora.also_train={show(lora.also_train)} names something other than the token "
            "tables. Choose among lora.also_train=[embedding,head]."
        )


def native_spec(
    architecture: Architecture,
    lora: LoraConfig,
    seq_len: int,
    key: str = "data.seq_len",
    has_score_head: bool = False,
) -> ModelSpec:
    """`key` is the one that asks for `seq_len` positions."""
    a = architecture
    family = family_of(architecture.family)
    if a.positions and seq_len > a.positions:
        raise InputError(
            f"{key}={seq_len} is more than the model's {a.positions} learned "
            f"positions. Use {key}={a.positions} or less."
        )
    fused = a.attention == "fused"
    frozen = lora.rank > 0
    quantized = lora.quantize != "none"
    stream = ResidualStream(a.hidden, family.norm, a.norm_eps, a.dropout, fused, frozen, quantized)
    layers = family.layers(a, stream)
    if frozen:
        layers = _adapted(layers, a.family, lora)
        check_also_train(lora)

    def trains(table: str) -> bool:
        tables = lora.also_train or ()
        return not frozen or table in tables or (a.tie_embeddings and bool(tables))

    embedding = EmbeddingBlock(stream, a.vocab, trains("embedding"), a.positions, a.padding_token)
    tied = {"weight": "embedding.weight"} if a.tie_embeddings else {}
    head = ScoreBlock(stream) if has_score_head else HeadBlock(stream, a.vocab, trains("head"))
    units = (
        UnitSpec.of("embedding", embedding),
        *(UnitSpec.of(f"layers.{n}.{b.kind}", b) for n, own in enumerate(layers) for b in own),
        UnitSpec.of("head", head, **tied),
    )
    router_loss = a.router_loss if a.experts else None
    return ModelSpec("native", units, a.hidden, a.vocab, a, router_loss=router_loss)
