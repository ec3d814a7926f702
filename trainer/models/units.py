"""A model as a list of units, which planning reads and the engine builds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from trainer.models.architecture import Architecture
from trainer.models.backends import BACKENDS, BackendSpec
from trainer.models.blocks.block import Block, Microbatch, UnitKind
from trainer.models.blocks.library import LibraryBlock, LibraryModel
from trainer.models.blocks.recurrence import DISTRIBUTIONS
from trainer.models.blocks.residual import ResidualBlock
from trainer.models.blocks.score import is_score
from trainer.models.parameters import ParamSpec

Recompute = Literal["none", "selective", "full"]
_LORA_DROPOUT = "its adapters draw a mask for each document (lora.dropout=0 turns that off)"
_DROPOUT = "its dropout draws a mask for each document (model.dropout=0 turns that off)"


@dataclass(frozen=True)
class UnitSpec:
    """A block at its place in a model. A pipeline can be cut between any two units."""

    name: str
    block: Block
    params: tuple[ParamSpec, ...]  # the block's, under their global names

    @classmethod
    def of(cls, name: str, block: Block, **tied: str) -> "UnitSpec":
        """`tied` gives the global names of the parameters that belong to an earlier unit."""
        params = (replace(p, name=tied.get(p.name, f"{name}.{p.name}")) for p in block.params)
        return cls(name, block, tuple(params))

    @property
    def kind(self) -> UnitKind:
        return self.block.kind

    @property
    def cost_key(self) -> str:
        return self.block.cost_key


@dataclass(frozen=True)
class ModelSpec:
    """The embedding, the layers' units in order, and the head."""

    backend_name: str
    units: tuple[UnitSpec, ...]
    hidden: int
    vocab: int | None  # None where the model does not say
    architecture: Architecture | None = None  # only for the native families
    notices: tuple[str, ...] = ()  # what the user is told about it before training
    library: LibraryModel | None = None  # only where transformers computes it
    router_loss: float | None = None  # its weight, or None where there is no such loss
    from_config: bool = False  # whether its weights are drawn as transformers would draw them

    @property
    def backend(self) -> BackendSpec:
        return BACKENDS[self.backend_name]

    @cached_property
    def experts(self) -> int:
        """The greatest number that divides every layer's experts, or 0 for a dense model."""
        return math.gcd(*(block.expert_count for block in self.blocks.values()))

    @cached_property
    def sparse_layers(self) -> int:
        return sum(bool(unit.block.expert_count) for unit in self.units)

    @cached_property
    def active_params(self) -> int:
        """The number of parameters, counting only the experts that one token goes through."""
        sizes = {
            param.name: param.numel * (unit.block.active_share if param.is_expert else 1)
            for unit in self.units
            for param in unit.params
        }
        return round(sum(sizes.values()))

    @property
    def fp32_hidden(self) -> bool:
        """Whether hidden states pass between units in fp32, whatever the precision."""
        return bool(self.library and self.library.fp32_hidden)

    @property
    def calls_per_document(self) -> bool:
        """Whether its layers may be called for each document, and not once for a microbatch."""
        return bool(self.library and not (self.library.packs and self.library.packs_trees))

    @cached_property
    def has_lora_dropout(self) -> bool:
        if self.library:
            return bool(self.library.lora_dropout)
        blocks = (unit.block for unit in self.units)
        return any(isinstance(block, ResidualBlock) and block.adapters.dropout for block in blocks)

    @property
    def why_unshared(self) -> str | None:
        """Why its documents cannot share a prefix, as a clause about "it", or None if they can."""
        if not self.backend.supports_trees:
            return "it takes only rows of data.seq_len tokens"
        if self.has_lora_dropout:
            return _LORA_DROPOUT
        if self.library:
            return self.library.why_unshared
        return _DROPOUT if self.architecture and self.architecture.dropout else None

    @property
    def can_share(self) -> bool:
        """Whether a prefix that documents have in common can be computed once."""
        return self.why_unshared is None

    @property
    def why_no_trunks(self) -> str | None:
        """Why its microbatches cannot read each other's keys, as a clause about "it", or None.

        Slices need that too.
        """
        if not self.backend.supports_trees:
            return self.why_unshared
        return self.library.why_no_trunks if self.library else None

    @property
    def can_lend(self) -> bool:
        return self.why_no_trunks is None

    def boundary_bytes(self, batch: Microbatch) -> int:
        """The size of the hidden state that passes between two units."""
        sized = replace(batch, value_bytes=4) if self.fp32_hidden else batch
        return sized.boundary_bytes(self.hidden)

    @property
    def units_per_layer(self) -> int:
        return 2 if self.architecture else 1

    @property
    def layers(self) -> int:
        return (len(self.units) - 2) // self.units_per_layer

    @cached_property
    def params(self) -> dict[str, ParamSpec]:
        return {param.name: param for unit in self.units for param in unit.params}

    @cached_property
    def blocks(self) -> dict[str, Block]:
        """The blocks that differ, by their cost keys."""
        return {unit.cost_key: unit.block for unit in self.units}

    @property
    def has_score_head(self) -> bool:
        """Whether it is a reward model, whose head gives one score in place of the logits."""
        return self.backend.supports_losses and any(is_score(p.name) for p in self.units[-1].params)

    @property
    def tables(self) -> tuple[ParamSpec, ...]:
        """The embedding's table and the head's, if it has one. Tied ones are the same."""
        first, last = self.library.tables if self.library else ("embedding.weight", "head.weight")
        if self.has_score_head:
            return (self.params[first],)
        return self.params[first], self.params.get(last, self.params[first])

    @property
    def missing_kernels(self) -> tuple[str, ...]:
        """The packages that would speed its recurrences up on a GPU, and are not installed."""
        blocks = (block for block in self.blocks.values() if isinstance(block, LibraryBlock))
        missing = {r.package for block in blocks for r in block.recurrences if not r.is_installed}
        return tuple(DISTRIBUTIONS[package] for package in sorted(missing))

    def with_kernels(self) -> "ModelSpec":
        """The same model, priced as if those were installed."""
        units = (
            replace(unit, block=unit.block.with_kernels(DISTRIBUTIONS))
            if isinstance(unit.block, LibraryBlock)
            else unit
            for unit in self.units
        )
        return replace(self, units=tuple(units))

    def frozen(self) -> "ModelSpec":
        """The same model with no parameter to train."""
        units = (
            replace(unit, params=tuple(replace(param, trainable=False) for param in unit.params))
            for unit in self.units
        )
        return replace(self, units=tuple(units))

    def cut(self, bound: int) -> float:
        """The cut, in layers, that lies before unit `bound`."""
        layers, half = divmod(bound - 1, self.units_per_layer)
        return layers + 0.5 if half else layers

    def bound(self, cut: float) -> int:
        return round(cut * self.units_per_layer) + 1

    def segments(self, chunk: range, recompute: Sequence[Recompute]) -> Iterator[range]:
        """A chunk's units as they are stashed: a layer recomputed whole keeps only one input."""
        start = chunk.start
        while start < chunk.stop:
            whole_layer = (
                self.units[start].kind == "attention"
                and start + 1 < chunk.stop
                and recompute[start] == recompute[start + 1] == "full"
            )
            stop = start + (2 if whole_layer else 1)
            yield range(start, stop)
            start = stop
