"""What every block states, and the terms in which it does so."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from trainer.models.parameters import ParamSpec

UnitKind = Literal["embedding", "attention", "mlp", "layer", "head"]


class TreeSize(NamedTuple):
    """The size of a microbatch of examples, or the mean of several."""

    tokens: int  # that go through the layers
    pairs: float  # of a query and a key that it sees, without a window
    targets: float  # the tokens that the head computes
    documents: float
    document_tokens: float  # which are the keys of all their paths
    longest: int  # of the documents
    past: float = 0.0  # the tokens of earlier microbatches that it reads
    chain_tokens: float = 64.0  # a mean length of its chains, which it is unlikely to fall below


@dataclass(frozen=True)
class Microbatch:
    """The size of one microbatch, and how the ranks of a stage share it."""

    sequences: float  # for a tree, how many rows its tokens would fill
    seq_len: int
    value_bytes: int  # 4 in fp32, 2 in bf16
    tp: int = 1
    sequence_parallel: bool = False
    cuda: bool = False
    cp: int = 1
    ep: int = 1
    compiled: bool = False
    pair_share: float = 1.0  # of attention's work on whole sequences, which documents leave
    tree: TreeSize | None = None  # None for rows

    @property
    def tokens(self) -> int:
        """The tokens that one group of tp ranks works on."""
        return round(self.sequences * self.seq_len) // self.cp

    @property
    def targets(self) -> int:
        """The tokens whose logits that group computes."""
        return math.ceil(self.tree.targets / self.cp) if self.tree else self.tokens

    @property
    def past_share(self) -> float:
        """How many earlier tokens it reads for each of its own. It is 0 without trunks."""
        return self.tree.past / self.tree.tokens if self.tree else 0.0

    def holding(self, tree: TreeSize) -> "Microbatch":
        """Return the microbatch of a tree, on the same ranks."""
        rows = tree.tokens / self.seq_len
        share = tree.pairs / (rows * math.comb(self.seq_len + 1, 2))
        return replace(self, sequences=rows, pair_share=share, tree=tree)

    def ranks(self, param: ParamSpec) -> int:
        """The number of ranks along the parameter's split axis."""
        return self.ep if param.is_expert else self.tp

    @property
    def local_tokens(self) -> int:
        """The tokens of the residual stream that one rank holds."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    def boundary_bytes(self, hidden: int) -> int:
        return self.local_tokens * hidden * self.value_bytes


class Kernel(NamedTuple):
    """The work of one rank in one of the passes F, I and W."""

    phase: str
    moved_bytes: float
    flops: float = 0.0
    calls: int = 1
    selective: bool = False  # whether selective recomputation runs it again
    flash: bool = False  # whether it is fused attention, which has a rate of its own


class AllToAll(NamedTuple):
    """An all-to-all in F, which I repeats in the other direction."""

    axis: str  # cp or ep
    size_bytes: float  # of one rank's buffer, with the part that it keeps


class Footprint(NamedTuple):
    """The activation bytes of one microbatch on one rank."""

    stash: float  # from F until I or B, the unit's input included
    pending: float  # from I until W
    workspace: float  # on top of the stash, while the unit's forward or backward runs


class Block:
    """Subclasses are frozen dataclasses whose fields hold all that affects their costs."""

    module: ClassVar[str]  # the dotted name of the class that computes it
    kind: UnitKind
    gathers_over_tp: ClassVar[bool] = True  # whether tp's collectives surround it

    @cached_property
    def cost_key(self) -> str:
        """Blocks with the same key cost the same, so one of them is profiled for all."""
        return f"{self.kind} {hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    @cached_property
    def params(self) -> tuple[ParamSpec, ...]:
        """The parameters, under their names within the unit."""
        return tuple(dict.fromkeys(self.parameters()))

    def parameters(self) -> Iterator[ParamSpec]:
        raise NotImplementedError

    def flops(self, seq_len: int) -> float:
        """The forward's FLOPs for one token, on all tp ranks together, as MFU counts them."""
        raise NotImplementedError

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        raise NotImplementedError

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        raise NotImplementedError

    def against_tp(self, tp: int) -> str | None:
        """Why so many tp ranks cannot share the block, as the words that follow `mesh.tp=N`."""
        return None

    def against_cp(self, cp: int, tp: int) -> str | None:
        """The same for `mesh.cp=N`."""
        return None if cp == 1 else "applies only to Stagewise's native families"

    def exchanges(self, batch: Microbatch) -> list[AllToAll]:
        return []

    def replayed_bytes(self, batch: Microbatch) -> float:
        """What the block keeps beside its input when it is recomputed."""
        return 0.0

    def lent_bytes(self, batch: Microbatch) -> float:
        """What a trunk keeps for its descendants, such as keys and values."""
        return 0.0

    @property
    def expert_count(self) -> int:
        return next((param.shape[0] for param in self.params if param.is_expert), 0)

    @property
    def active_share(self) -> float:
        """The share of its experts that a token goes through."""
        return 1.0


def elementwise(
    size: float, forward: float, backward: float, selective: bool = False
) -> list[Kernel]:
    """A kernel that reads or writes `size` bytes so many times in each direction."""
    return [Kernel("F", forward * size, selective=selective), Kernel("I", backward * size)]


def products(params: tuple[ParamSpec, ...], batch: Microbatch, pieces: int = 1) -> Iterator[Kernel]:
    """The three products of each matrix among the parameters, for so many runs of tokens."""
    for param in (param for param in params if len(param.shape) == 2):
        rows, columns = param.largest_shard(batch.tp)
        flops = 2 * batch.tokens * rows * columns / pieces
        ends = batch.tokens * (rows + columns) * batch.value_bytes / pieces
        for phase in "FI":
            yield Kernel(phase, ends + rows * columns * batch.value_bytes, flops, pieces)
        if param.trainable:  # its gradient is added to an fp32 accumulator, read and written
            yield Kernel("W", ends + rows * columns * 8, flops, pieces)


def dequantizing(params: tuple[ParamSpec, ...], batch: Microbatch) -> Iterator[Kernel]:
    """A 4-bit weight is written out in full for its product, in F and again in I."""
    for param in (param for param in params if param.quantized):
        moved = param.held_bytes(batch.ranks(param), 0) + dequantized_bytes((param,), batch)
        yield from elementwise(moved, 1, 1)


def dequantized_bytes(params: tuple[ParamSpec, ...], batch: Microbatch) -> int:
    """The workspace for the largest 4-bit weight, since one is written out at a time."""

    def values(param: ParamSpec) -> int:
        ranks = batch.ranks(param)
        return math.prod(param.largest_shard(ranks if param.cuts_between_blocks(ranks) else 1))

    return batch.value_bytes * max((values(p) for p in params if p.quantized), default=0)
