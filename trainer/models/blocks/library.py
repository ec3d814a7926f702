"""A part of a model that `transformers` computes, with the costs that a trace of it has shown."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.models.blocks.block import (
    AllToAll,
    Block,
    Footprint,
    Kernel,
    Microbatch,
    UnitKind,
    dequantized_bytes,
    dequantizing,
)
from trainer.models.blocks.experts import routing_room, weight_gradient_bytes
from trainer.models.blocks.fusion import Fusion, ModuleCost
from trainer.models.blocks.paths import path_kernels, path_workspace
from trainer.models.blocks.recurrence import Recurrence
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
    lora_dropout: float = 0.0
    own_experts: bool = False  # whether Stagewise computes its experts, which ep can then divide
    router_loss: bool = False  # whether the router's loss is computed
    router_output: str | None = None  # "logits" or "probabilities", if its routers record those
    routing_biases: tuple[str, ...] = ()  # their paths within a layer
    first_fp32_layer: int | None = None  # from whose input on the hidden state is always in fp32
    packs_trees: bool = False  # whether a tree is one call; otherwise each of its documents is one
    why_unshared: str | None = "the self-check has not shown that it can"  # None where it shares
    why_no_trunks: str | None = "the self-check has not shown that it can"  # None where it lends

    @property
    def fp32_hidden(self) -> bool:
        return self.first_fp32_layer is not None

    def is_one_call(self, is_tree: bool) -> bool:
        return self.packs_trees if is_tree else self.packs


class Routed(NamedTuple):
    """What one of a layer's mixtures gives its experts to do."""

    per_token: int  # the experts that a token goes through
    width: int  # of a row
    stash: float  # the bytes that the experts keep for one sequence


class Attended(NamedTuple):
    """What a layer gives Stagewise's attention kernel."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    has_sinks: bool = False

    def sizes(self, batch: Microbatch) -> tuple[int, int]:
        """The bytes of a microbatch's queries, and of its keys."""
        head = batch.tokens * self.head_dim * batch.value_bytes
        return self.heads * head, self.kv_heads * head


@dataclass(frozen=True)
class Work:
    """What one sequence takes in one of the passes F, I and W."""

    phase: str
    calls: int = 0
    flops: float = 0.0
    attention_flops: float = 0.0
    activation_bytes: float = 0.0
    weight_bytes: float = 0.0  # these are moved once for all the sequences of a call
    score_flops: float = 0.0  # the part of `flops` that grows with the square of a call's length
    score_bytes: float = 0.0  # and that of `activation_bytes`


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


@dataclass(frozen=True)
class LibraryBlock(Block):
    module = "trainer.backends.transformers.units.LibraryUnit"

    kind: UnitKind
    model: LibraryModel
    variant: int = 0  # layers with the same number have the same modules and settings
    own_params: tuple[ParamSpec, ...] = ()
    work: tuple[Work, ...] = ()
    held: Footprint = Footprint(0, 0, 0)  # by one sequence
    routed: tuple[Routed, ...] = ()  # `work` and `held` include it, as if routing were even
    scores: Footprint = Footprint(0, 0, 0)  # the part of `held` that has a value for each pair
    attended: tuple[Attended, ...] = ()
    mixed: tuple[str, ...] = ()  # whether it has a "convolution" and a "recurrence"
    recurrences: tuple[Recurrence, ...] = ()
    work_around: tuple[Work, ...] = ()  # the parts of `work` and `held` outside the recurrences
    held_around: Footprint = Footprint(0, 0, 0)
    fusions: tuple[Fusion, ...] = ()  # `work` and `held` are those of the library's own code

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.own_params

    def flops(self, seq_len: int) -> float:
        """MFU counts attention over all pairs, although a causal kernel computes half of them."""
        forward = (work for work in self.work if work.phase == "F")
        return sum(work.flops + 2 * work.attention_flops for work in forward) / seq_len

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        sequences = batch.sequences
        rounds = 1 if self.model.packs and self.kind != "head" else sequences
        pairs = 1.0  # of attention's work, over what the same tokens would give in rows
        if tree := batch.tree:
            rounds = 1 if self.model.packs_trees else tree.documents
            pairs = sequences if self._masks_whole_trees else batch.pair_share
            if self.kind == "head":
                sequences = max(1, batch.targets) / batch.seq_len
                rounds = max(sequences, 0.5)  # a sequence's head has at least two pieces
        saved = self._saved_by_fusion(batch)
        saved_calls = {"F": saved.forward_calls, "I": saved.backward_calls, "W": 0}
        saved_bytes = {"F": saved.forward_passes, "I": saved.backward_passes, "W": 0}
        for work in (work for work in self._work(batch) if work.calls):
            calls = math.ceil((work.calls - saved_calls[work.phase]) * rounds)
            activations = work.activation_bytes + work.score_bytes * (pairs - 1)
            activations -= saved_bytes[work.phase]
            moved = activations * sequences + work.weight_bytes * rounds
            flops = (work.flops + work.score_flops * (pairs - 1)) * sequences
            yield Kernel(work.phase, moved / calls, flops / calls, calls)
            yield Kernel(work.phase, 0, work.attention_flops * sequences * pairs, flash=True)
        for each in self.attended:
            yield from path_kernels(batch, *each.sizes(batch), each.window)
        for recurrence in self.recurrences:
            yield from recurrence.kernels(batch)
        yield from dequantizing(self.params, batch)
        for param in (p for p in self.params if p.is_expert and len(p.shape) == 3):
            # The trace gave all rows to one expert, so the weights of the others are added here.
            own, *matrix = param.largest_shard(batch.ep)
            calls = math.ceil(rounds * (1 if batch.cuda else own))
            size = batch.value_bytes
            passes = {"F": size, "I": size} | ({"W": 8 + 2 * size} if param.trainable else {})
            for phase, moved in passes.items():
                yield Kernel(
                    phase, rounds * (own - 1) * math.prod(matrix) * moved / calls, 0, calls
                )
        for exchange in self.exchanges(batch):  # the rows are sorted by expert, or back by rank
            yield from (Kernel(phase, 2 * exchange.size_bytes) for phase in "FI")

    def _saved_by_fusion(self, batch: Microbatch) -> ModuleCost:
        """For one sequence."""
        used = self.fusions if batch.compiled else ()
        each = (fusion.saved(batch.seq_len, batch.value_bytes) for fusion in used)
        return ModuleCost(*map(sum, zip(*each, strict=True)))

    def _plain_share(self, batch: Microbatch, padded: float) -> float:
        """How often the traced recurrences count, with this share of their most padding."""
        first = self.recurrences[0]
        return 0.0 if first.has_kernel(batch) else 1 + padded * first.padding(batch)

    def _work(self, batch: Microbatch) -> Iterator[Work]:
        """In its PyTorch form a recurrence loops over a row's chunks, and a tree is one row."""
        if not self.work_around:
            yield from self.work
            return
        share = self._plain_share(batch, 0.5)
        loops = share * (batch.sequences if batch.tree else 1)
        for around, whole in zip(self.work_around, self.work, strict=True):
            yield replace(
                around,
                calls=round(_between(around.calls, whole.calls, loops)),
                flops=_between(around.flops, whole.flops, share),
                activation_bytes=_between(around.activation_bytes, whole.activation_bytes, share),
            )

    def _held(self, batch: Microbatch) -> Footprint:
        if not self.work_around:
            return Footprint(*(size * batch.sequences for size in self.held))
        share = self._plain_share(batch, 1.0)
        pairs = zip(self.held_around, self.held, strict=True)
        stash, pending, workspace = (_between(*pair, share) * batch.sequences for pair in pairs)
        for own in (each.footprint(batch) for each in self.recurrences):
            stash += own.stash
            # A kernel's backward runs once the rest of the layer has freed its workspace.
            workspace = workspace + own.workspace if share else max(workspace, own.workspace)
        return Footprint(stash, pending, workspace)

    def with_kernels(self, packages: Container[str]) -> "LibraryBlock":
        """The same block, where these are the modules of kernels that are installed."""
        marked = (each._replace(is_installed=each.package in packages) for each in self.recurrences)
        return replace(self, recurrences=tuple(marked))

    @property
    def _masks_whole_trees(self) -> bool:
        """The library's own kernels compute all of a call's pairs, and mask the others out."""
        return self.model.packs_trees and self.model.attention in ("sdpa", "eager")

    @property
    def active_share(self) -> float:
        return self.routed[0].per_token / self.expert_count if self.routed else 1.0

    def exchanges(self, batch: Microbatch) -> list[AllToAll]:
        sizes = (each.per_token * batch.boundary_bytes(each.width) for each in self.routed)
        return [AllToAll("ep", size) for size in sizes] * 2 * (batch.ep > 1)

    def replayed_bytes(self, batch: Microbatch) -> float:
        """Each row's expert, and the orders that sort the rows here and where they arrive."""
        orders = 3 + 2 * routing_room(batch.ep) * (batch.ep > 1)
        return 8 * orders * batch.tokens * sum(each.per_token for each in self.routed)

    def lent_bytes(self, batch: Microbatch) -> float:
        states = sum(each.lent_bytes(batch) for each in self.recurrences)
        return states + sum(2 * each.sizes(batch)[1] for each in self.attended)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        stash, pending, workspace = self._held(batch)
        # The trace does not tell how much of this is spared at the layer's peak.
        spared = self._saved_by_fusion(batch).stashed_copies * batch.sequences
        stash -= spared
        workspace += spared
        if tree := batch.tree:  # a call may be longer than a row
            longest = tree.tokens if self.model.packs_trees else tree.longest
            more = max(0, longest / batch.seq_len - 1) * batch.sequences
            stash += self.scores.stash * more
            workspace += self.scores.workspace * more
        for each in self.attended:
            workspace += path_workspace(batch, *each.sizes(batch), each.head_dim, each.window)
        if self.kind == "head":  # it takes one piece of a sequence at a time
            size = 4 if self.model.fp32_hidden else batch.value_bytes
            rows = batch.tokens + 2 * batch.targets * bool(batch.tree)  # picked, and their gradient
            workspace = self.held.workspace + rows * math.prod(self.model.state) * size
        if batch.value_bytes == 2 and not batch.cuda and self.kind != "embedding":
            # A CPU rounds a weight gradient to bf16 before it adds it to the accumulator.
            dense = (p.numel for p in self.params if p.trainable and not p.is_expert)
            workspace += 2 * max(dense, default=0)
        stacks = tuple(p for p in self.params if len(p.shape) == 3)
        workspace += weight_gradient_bytes(stacks, batch) + dequantized_bytes(self.params, batch)
        even = sum(each.stash for each in self.routed) * batch.sequences
        room = even * (routing_room(batch.ep) - 1)
        arrived = max((each.size_bytes for each in self.exchanges(batch)), default=0)
        workspace += arrived * routing_room(batch.ep)
        return Footprint(stash + room, pending + room * bool(pending), workspace)

    def against_tp(self, tp: int) -> str | None:
        if tp == 1:
            return None
        return (
            "cannot divide the layers of a model that transformers computes; more stages "
            "(mesh.pp), memory=recompute or LoRA make it fit instead"
        )
