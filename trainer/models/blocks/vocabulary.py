"""The embedding and the head. tp divides their tables by vocabulary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.models.blocks.block import Block, Footprint, Kernel, Microbatch, elementwise, products
from trainer.models.blocks.residual import ResidualStream
from trainer.models.parameters import ParamSpec

_LOGITS_AT_ONCE = 2**26
_GPU_PIECE = 2048  # tokens; each piece reads and writes the table's whole accumulator


@dataclass(frozen=True)
class _VocabularyBlock(Block):
    stream: ResidualStream
    vocab: int
    trains_table: bool

    @property
    def table(self) -> ParamSpec:
        shape = self.vocab, self.stream.hidden
        return ParamSpec("weight", shape, split_dim=0, trainable=self.trains_table)

    def against_tp(self, tp: int) -> str | None:
        return f"is more than model.vocab={self.vocab}" if tp > self.vocab else None

    def against_cp(self, cp: int, tp: int) -> str | None:
        return None


@dataclass(frozen=True)
class EmbeddingBlock(_VocabularyBlock):
    module = "trainer.nn.embedding.Embedding"
    kind = "embedding"

    positions: int  # rows of learned positions, if any
    padding_token: int | None

    def parameters(self) -> Iterator[ParamSpec]:
        yield self.table
        if self.positions:
            yield self.stream.replicated(
                "positions", (self.positions, self.stream.hidden), "normal"
            )

    def flops(self, seq_len: int) -> float:
        return 0.0

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from elementwise(batch.tokens * self.stream.hidden * batch.value_bytes, 2, 6)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        """The table's gradient needs that of every token, which it copies to fp32."""
        values = batch.tokens * self.stream.hidden
        size = batch.value_bytes
        stash = self.stream.mask_bytes(batch) + self.stream.statistics_bytes(batch)
        workspace = values * (size + (4 if self.trains_table else size))
        return Footprint(stash, values * size * self.trains_table, workspace)


@dataclass(frozen=True)
class HeadBlock(_VocabularyBlock):
    """It finishes both of its gradients in the forward, so that it never holds all the logits."""

    module = "trainer.nn.head.Head"
    kind = "head"

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.stream.norm_params()
        yield self.table

    def piece(self, tokens: int, tp: int, cuda: bool) -> int:
        """How many tokens' logits exist at once. It is the same on all tp ranks."""
        pieces = math.ceil(tokens * math.ceil(self.vocab / tp) / _LOGITS_AT_ONCE)
        return math.ceil(tokens / max(2, min(pieces, tokens // _GPU_PIECE) if cuda else pieces))

    def _largest_piece(self, batch: Microbatch) -> int:
        """A shorter tree may have larger pieces, because it has fewer."""
        if not batch.tree:
            return self.piece(batch.tokens, batch.tp, batch.cuda)
        most = math.ceil(_LOGITS_AT_ONCE / math.ceil(self.vocab / batch.tp))
        return min(math.ceil(batch.tokens / 2), max(most, 3 * _GPU_PIECE // 2 * batch.cuda))

    def flops(self, seq_len: int) -> float:
        return 2.0 * self.table.numel

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from self.stream.norm_kernels(batch)
        if batch.tree:  # the trained tokens are picked out, and their gradients put back
            yield from elementwise(batch.boundary_bytes(self.stream.hidden), 2, 2)
            batch = replace(batch, sequences=max(1, batch.targets) * batch.cp / batch.seq_len)
        pieces = math.ceil(batch.tokens / self.piece(batch.tokens, batch.tp, batch.cuda))
        yield from products(self.params, batch, pieces)
        logits = batch.tokens * self.vocab / batch.tp
        size = batch.value_bytes
        if batch.compiled:
            yield from elementwise(logits * size, 1, 2)
        else:  # the softmax is taken in fp32, and bf16 is copied there and back
            moved = 8 + 6 * (size == 2)
            yield from elementwise(logits, moved, moved)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        hidden = self.stream.hidden
        size = batch.value_bytes
        vocab = math.ceil(self.vocab / batch.tp)
        piece = self._largest_piece(batch)
        logits = piece * vocab * (2 * size if batch.compiled else 4 if size == 4 else 6)
        # A CPU rounds the weight gradient to bf16 before it adds it to the accumulator.
        rounded = vocab * hidden * 2 if size == 2 and not batch.cuda else 0
        rows = batch.tokens * (1 + batch.sequence_parallel) + piece  # of inputs and gradients
        rows += 2 * batch.targets * bool(batch.tree)  # the trained ones, picked out
        stash = 2 * batch.boundary_bytes(hidden) + self.stream.statistics_bytes(batch)
        return Footprint(stash, 0, logits + rounded + rows * hidden * size)
