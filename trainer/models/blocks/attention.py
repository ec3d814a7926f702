"""Causal self-attention with grouped heads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainer.models.architecture import RopeScaling
from trainer.models.blocks.block import AllToAll, Footprint, Kernel, Microbatch, elementwise
from trainer.models.blocks.paths import FLASH_HEAD_SIZES as FLASH_HEAD_SIZES
from trainer.models.blocks.paths import path_kernels, path_workspace
from trainer.models.blocks.residual import Projection, ResidualBlock
from trainer.models.parameters import ParamSpec

_UNFUSED_MASK_BYTES = 14  # for each pair of a tree's tokens, while its mask is built


class Rope(NamedTuple):
    theta: float
    scaling: RopeScaling | None = None


@dataclass(frozen=True)
class AttentionBlock(ResidualBlock):
    module = "trainer.backends.native.attention.Attention"
    kind = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    out_bias: bool
    rope: Rope | None = None
    qk_norm: bool = False
    window: int | None = None  # the tokens that a query sees, itself included
    score_dropout: float = 0.0  # only planned

    @property
    def projections(self) -> list[Projection]:
        hidden = self.stream.hidden
        head = self.head_dim
        return [
            Projection("q_proj", hidden, self.heads * head, True, head, self.qkv_bias),
            Projection("k_proj", hidden, self.kv_heads * head, True, head, self.qkv_bias),
            Projection("v_proj", hidden, self.kv_heads * head, True, head, self.qkv_bias),
            Projection("o_proj", self.heads * head, hidden, False, head, self.out_bias),
        ]

    def parameters(self) -> Iterator[ParamSpec]:
        yield from super().parameters()
        for name in ("q_norm.weight", "k_norm.weight") if self.qk_norm else ():
            yield ParamSpec(name, (self.head_dim,), "ones", trainable=not self.stream.frozen)

    def against_tp(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"does not divide model.heads={self.heads}"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"neither divides nor is a multiple of model.kv_heads={self.kv_heads}"
        return None

    def against_cp(self, cp: int, tp: int) -> str | None:
        """Each cp rank attends with some of its tp rank's heads, over the whole sequence."""
        each = f", of which each of mesh.tp={tp} has" * (tp > 1)
        if (heads := self.heads // tp) % cp:
            return f"does not divide model.heads={self.heads}" + f"{each} {heads}" * (tp > 1)
        if (keys := max(1, self.kv_heads // tp)) % cp and cp % keys:
            said = f"neither divides nor is a multiple of model.kv_heads={self.kv_heads}"
            return said + f"{each} {keys}" * (tp > 1)
        return None

    def exchanges(self, batch: Microbatch) -> list[AllToAll]:
        queries, keys, _ = self._sizes(batch)
        return [AllToAll("cp", queries + 2 * keys), AllToAll("cp", queries)] * (batch.cp > 1)

    def _span(self, seq_len: int) -> float:
        """Twice the keys that a query sees on average. Without a window that is `seq_len`."""
        window = min(self.window or seq_len, seq_len)
        return window * (2 - window / seq_len)

    def _sizes(self, batch: Microbatch) -> tuple[int, int, int]:
        """One rank's bytes of queries and of keys, and its number of scores.

        Keys are repeated until each cp rank gets a head.
        """
        head = batch.tokens * self.head_dim * batch.value_bytes
        heads = self.heads // batch.tp
        seen = batch.seq_len
        if batch.tree and not self.stream.fused:  # one call, for all its tokens and their past
            seen = batch.tokens * batch.cp + round(batch.tree.past)
        scores = heads * batch.tokens * seen
        return head * heads, head * max(batch.cp, self.kv_heads // batch.tp), scores

    def flops(self, seq_len: int) -> float:
        return super().flops(seq_len) + 4 * self._span(seq_len) * self.heads * self.head_dim

    @property
    def can_join_columns(self) -> bool:
        return super().can_join_columns and bool(self.rope) and not self.qk_norm

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from super().kernels(batch)
        queries, keys, scores = self._sizes(batch)
        flops = 2 * scores * self.head_dim  # of one product over all pairs
        if self.qk_norm:
            yield from elementwise(queries + keys, 2, 5)
        if self.rope and batch.compiled:  # the kernel also lays the values beside the others
            yield from elementwise(queries + 2 * keys, 2, 2)
        elif self.rope:
            yield from elementwise(queries + keys, 5, 5)
        for exchange in self.exchanges(batch):  # heads are laid out for it
            yield from elementwise(exchange.size_bytes, 2, 2)
        if self.stream.fused:  # the visible half of two products forward, and of five backward
            # A tree's documents may be longer than a row, so only its window bounds its pairs.
            span = 2 * (self.window or math.inf) if batch.tree else self._span(batch.seq_len)
            visible = flops * min(span / batch.seq_len, batch.pair_share)
            yield from path_kernels(batch, queries, keys, self.window)
            yield Kernel("F", 0, visible, flash=True)
            yield Kernel("I", 0, 2.5 * visible, flash=True)
            yield from elementwise(queries + keys, 2, 4)
            return
        stored = scores * batch.value_bytes
        dropout = 2.5 * bool(self.score_dropout)
        yield Kernel("F", stored + 2 * queries, flops, calls=2, selective=True)
        yield Kernel("I", stored + 2 * queries, flops, calls=4)
        yield from elementwise(stored, 2 + dropout, 3 + dropout, selective=True)
        yield from elementwise(queries, 2, 6)  # heads are laid out for the products, and back

    def lent_bytes(self, batch: Microbatch) -> float:
        return 2 * self._sizes(batch)[1]

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        queries, keys, scores = self._sizes(batch)
        wide = queries + 2 * keys
        fused = self.stream.fused
        stash, pending, workspace = self._around(batch, wide, queries, selective and fused)
        stash += wide + queries + (queries + keys) * self.qk_norm
        if batch.cp > 1:  # the result is kept before its exchange and after it
            stash = stash + queries * self.trains(column=False)
            workspace = workspace + wide
        per_token = self.heads // batch.tp * (1 + 2 * self.qk_norm)
        stash += self.stream.statistics_bytes(batch, per_token)
        if fused:
            workspace += path_workspace(batch, queries, keys, self.head_dim, self.window)
        elif batch.tree:
            workspace += _UNFUSED_MASK_BYTES * batch.tree.tokens**2 * (1 + batch.past_share)
            stash += 2 * keys * batch.past_share  # they are joined with its own
        if not fused:  # dropout would also keep the scores' mask and their dropped copy
            size = batch.value_bytes
            stored = scores * (2 * size + 1 if self.score_dropout else size)
            stash = stash + stored * (not selective)
            workspace = workspace + stored * (2 + selective)
        elif batch.cuda and not (batch.value_bytes == 2 and self.head_dim in FLASH_HEAD_SIZES):
            # That kernel needs a key and value for each query head. A joined buffer keeps its own.
            joined = keys < queries and (batch.compiled or batch.cp > 1)
            stash += 2 * (queries - keys * (not joined))
        return Footprint(stash, pending, workspace)
