"""A part of a model that `transformers` computes, with the costs that a trace of it has shown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.models.blocks.block import Block, Footprint, Kernel, Microbatch, UnitKind
from trainer.models.parameters import ParamSpec


@dataclass(frozen=True)
class LibraryModel:
    """All that a rank needs to build the library's model and to call its parts."""

    settings: str  # its config.json
    attention: str = "eager"  # the name of an attention function in the library
    packs: bool = False  # whether a microbatch is one call; otherwise each document is one
    returns: int = 0  # the length of the tuple that a layer returns, or 0 for a bare tensor
    state: tuple[int, ...] = ()  # the shape of one token's hidden state
    vocab: int = 0  # the number of logits
    tables: tuple[str, ...] = ()  # the names of the embedding's table and of the head's
    lora_scale: float = 0.0


@dataclass(frozen=True)
class Work:
    """What one sequence takes in one of the passes F, I and W."""

    phase: str
    calls: int = 0
    flops: float = 0.0
    attention_flops: float = 0.0
    activation_bytes: float = 0.0
    weight_bytes: float = 0.0  # these are moved once for all the sequences of a call


@dataclass(frozen=True)
class LibraryBlock(Block):
    module = "trainer.library.units.LibraryUnit"

    kind: UnitKind
    model: LibraryModel
    variant: int = 0  # layers with the same number have the same modules and settings
    own_params: tuple[ParamSpec, ...] = ()
    work: tuple[Work, ...] = ()
    held: Footprint = Footprint(0, 0, 0)  # by one sequence

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.own_params

    def flops(self, seq_len: int) -> float:
        """MFU counts attention over all pairs, although a causal kernel computes half of them."""
        forward = (work for work in self.work if work.phase == "F")
        return sum(work.flops + 2 * work.attention_flops for work in forward) / seq_len

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        rounds = 1 if self.model.packs and self.kind != "head" else batch.sequences
        for work in (work for work in self.work if work.calls):
            calls = work.calls * rounds
            moved = work.activation_bytes * batch.sequences + work.weight_bytes * rounds
            yield Kernel(work.phase, moved / calls, work.flops * batch.sequences / calls, calls)
            yield Kernel(work.phase, 0, work.attention_flops * batch.sequences, flash=True)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        stash, pending, workspace = (size * batch.sequences for size in self.held)
        if self.kind == "head":  # it takes one piece of a sequence at a time
            workspace = self.held.workspace + batch.boundary_bytes(math.prod(self.model.state))
        if batch.value_bytes == 2 and not batch.cuda and self.kind != "embedding":
            # A CPU rounds a weight gradient to bf16 before it adds it to the accumulator.
            workspace += 2 * max((p.numel for p in self.params if p.trainable), default=0)
        return Footprint(stash, pending, workspace)

    def against_tp(self, tp: int) -> str | None:
        if tp == 1:
            return None
        return (
            "cannot divide the layers of a model that transformers computes; more stages "
            "(mesh.pp), memory=recompute or LoRA make it fit instead"
        )
