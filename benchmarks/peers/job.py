"""What all contenders share, and what a peer's user chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from trainer.config.schema import Config
from trainer.data import peeking
from trainer.data.sequences import Dataset
from trainer.models.units import ModelSpec
from trainer.parallel.world import World
from trainer.planning.plan import Plan


@dataclass(frozen=True)
class Job:
    """The peers take only the mesh and the batch's shape from Stagewise's plan."""

    config: Config
    model: ModelSpec
    plan: Plan
    world: World
    kernels: Mapping[str, str] = field(default_factory=dict)  # the plain layers' choices, by class
    packed_microbatches: int = 0  # into which the peers pack a step's documents
    data: Dataset | None = None  # Stagewise's, with the reference that its loss needs

    @cached_property
    def has_examples(self) -> bool:
        return peeking.has_examples(self.config)

    @property
    def micro_batch_size(self) -> int:
        """The peers take whole sequences, also where Stagewise slices them."""
        layout = self.plan.layout
        return 1 if layout.batching else layout.micro_batch_size

    @property
    def microbatches(self) -> int:
        """The peers' number of them."""
        if self.has_examples:
            return self.packed_microbatches
        layout = self.plan.layout
        return layout.global_batch_size // layout.mesh.dp // self.micro_batch_size

    @property
    def longest_document(self) -> int:
        return self.config.data.max_len or self.config.data.seq_len

    @property
    def pipeline_tokens(self) -> int:
        layout = self.plan.layout
        return layout.global_batch_size // layout.mesh.dp * self.config.data.seq_len


class Setup(NamedTuple):
    schedule: str
    bounds: tuple[int, ...]  # chunk c holds units bounds[c] to bounds[c + 1]
    recomputed: tuple[int, ...] = ()  # the units under activation checkpointing

    def describe(self, model: ModelSpec) -> str:
        cuts = ",".join(f"{model.cut(bound):g}" for bound in self.bounds[1:-1])
        recomputed = f", {len(self.recomputed)} units recomputed" if self.recomputed else ""
        return f"{self.schedule} [{cuts}]{recomputed}"


class Result(NamedTuple):
    loss: float
    grad_norm: float


class Contender(Protocol):
    def step(self, number: int) -> Result | None:
        """One whole training step, counted from 1. Every rank calls it."""
