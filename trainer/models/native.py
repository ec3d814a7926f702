"""Assembles the units of a native family's model, with LoRA where it is asked for."""

from dataclasses import replace

from trainer.config.keys import show
from trainer.config.schema import LoraConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.blocks.residual import Adapters, ResidualBlock, ResidualStream
from trainer.models.blocks.vocabulary import EmbeddingBlock, HeadBlock
from trainer.models.family import Family, family_of
from trainer.models.units import ModelSpec, UnitSpec


def lora_scale(lora: LoraConfig) -> float:
    return 2.0 if lora.alpha is None or not lora.rank else lora.alpha / lora.rank


def _adapted(block: ResidualBlock, family: Family, lora: LoraConfig) -> ResidualBlock:
    names = {each.name: family.hub_name(each.name) for each in block.projections}
    joined = {theirs for theirs in names.values() if list(names.values()).count(theirs) > 1}
    targets = tuple(
        (ours, theirs if theirs in joined else ours)
        for ours, theirs in names.items()
        if lora.targets is None or theirs in lora.targets
    )
    return replace(block, adapters=Adapters(lora.rank, lora_scale(lora), targets))


def _check_lora(lora: LoraConfig, name: str, blocks: list[ResidualBlock]) -> None:
    names = (family_of(name).hub_name(each.name) for b in blocks for each in b.projections)
    known = list(dict.fromkeys(names))
    if lora.targets is not None and not (lora.targets and set(lora.targets) <= set(known)):
        raise InputError(
            f"lora.targets={show(lora.targets)} does not name projections of {name}. "
            f"Choose among lora.targets={show(known)}."
        )
    check_also_train(lora)


def check_also_train(lora: LoraConfig) -> None:
    if not set(lora.also_train or ()) <= {"embedding", "head"}:
        raise InputError(
            f"lora.also_train={show(lora.also_train)} names something other than the token "
            "tables. Choose among lora.also_train=[embedding,head]."
        )


def native_spec(kind: str, architecture: Architecture, lora: LoraConfig, seq_len: int) -> ModelSpec:
    a, family = architecture, family_of(architecture.family)
    if a.positions and seq_len > a.positions:
        raise InputError(
            f"data.seq_len={seq_len} is more than the model's {a.positions} learned "
            f"positions. Use data.seq_len={a.positions} or less."
        )
    fused, frozen = a.attention == "fused", lora.rank > 0
    quantized = lora.quantize != "none"
    stream = ResidualStream(a.hidden, family.norm, a.norm_eps, a.dropout, fused, frozen, quantized)
    layers = family.layers(a, stream)
    blocks = {block: block for layer in layers for block in layer}
    if frozen:
        _check_lora(lora, a.family, list(blocks))
        blocks = {block: _adapted(block, family, lora) for block in blocks}

    def trains(table: str) -> bool:
        tables = lora.also_train or ()
        return not frozen or table in tables or (a.tie_embeddings and bool(tables))

    embedding = EmbeddingBlock(stream, a.vocab, trains("embedding"), a.positions, a.padding_token)
    tied = {"weight": "embedding.weight"} if a.tie_embeddings else {}
    units = (
        UnitSpec.of("embedding", embedding),
        *(
            UnitSpec.of(f"layers.{n}.{b.kind}", blocks[b])
            for n, own in enumerate(layers)
            for b in own
        ),
        UnitSpec.of("head", HeadBlock(stream, a.vocab, trains("head")), **tied),
    )
    return ModelSpec(
        kind, units, a.hidden, a.vocab, a, router_loss=a.router_loss if a.experts else None
    )
