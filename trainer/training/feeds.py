"""Turns a step's sequences into one replica's microbatches: as rows, or as a tree of examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from trainer.config.mesh import Coordinates
from trainer.config.schema import Config
from trainer.data.sequences import IGNORED, Dataset
from trainer.data.tree.batching import Batching
from trainer.data.tree.microbatch import TokenTree
from trainer.data.tree.rows import row_slices, unpadded_lengths
from trainer.data.tree.skipping import without_skipped
from trainer.data.tree.step import lay_out
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, microbatches, tree_batch
from trainer.planning.plan import Layout, Plan
from trainer.planning.steps.batching import sizes_of
from trainer.schedule.records import ReplicaLoad
from trainer.training.dealing import Dealer, Dealt

DropoutSeed = tuple[int, int] | None

_PROBED_SHARE = 8  # of so many sequences of a step of examples, the noise probe takes one
_ROUNDING = 16  # tokens


class Share(NamedTuple):
    """One replica's part of a step. It is read on any thread, and touches no device until asked."""

    batches: Callable[[torch.device, DropoutSeed], list[Batch]]
    load: ReplicaLoad

    def counting(self, skipped_targets: int) -> "Share":
        """Return the share, whose first microbatch adds so many targets to the loss's divisor."""

        def batches(device: torch.device, dropout_seed: DropoutSeed) -> list[Batch]:
            first, *others = self.batches(device, dropout_seed)
            return [replace(first, skipped_targets=skipped_targets), *others]

        return Share(batches, self.load)


class Probe(NamedTuple):
    """The part of a step whose gradient the noise scale compares with the whole step's."""

    sequences: int
    is_per_replica: bool  # each replica has so many sequences, and their gradients stay apart


class Feed(ABC):
    """What a replica gets depends on the data and the layout alone, so the ranks need not talk.

    A step holds the `count` sequences from `first` on, which is at most a global batch.
    """

    def __init__(self, config: Config, model: ModelSpec, data: Dataset, place: Coordinates) -> None:
        self._config = config
        self._model = model
        self._data = data
        self._replica = place.dp
        self._stage = place.stage

    @abstractmethod
    def training(self, layout: Layout, first: int, count: int) -> Share: ...

    def evaluation(self, layout: Layout, first: int, count: int) -> Share:
        return self.training(layout, first, count)

    @abstractmethod
    def probe(self, layout: Layout) -> Probe: ...

    @abstractmethod
    def probed(self, layout: Layout, first: int) -> Share: ...

    def dealing_gain(self, plan: Plan, first: int) -> float:
        """Simulate the share of a step that `schedule.balance` saves, from sequence `first` on."""
        return 0.0


class RowFeed(Feed):
    """Every step has the same shape. A short one is filled up with rows that add to no loss."""

    def training(self, layout: Layout, first: int, count: int) -> Share:
        return _row_share(layout, self._dealer.share(layout, self._replica, first), count)

    def evaluation(self, layout: Layout, first: int, count: int) -> Share:
        rows = layout.global_batch_size // layout.mesh.dp
        return _row_share(layout, self._in_order(layout, first, rows), count)

    def probe(self, layout: Layout) -> Probe:
        # Only without cp and experts has each replica a whole gradient before the reduction.
        if layout.mesh.cp == 1 and not self._model.experts:
            return Probe(layout.micro_batch_size, is_per_replica=True)
        return Probe(layout.micro_batch_size * layout.mesh.dp, is_per_replica=False)

    def probed(self, layout: Layout, first: int) -> Share:
        """The replica's first microbatch before dealing is a fair sample."""
        rows = self._in_order(layout, first, layout.micro_batch_size)
        return _row_share(layout, rows, layout.global_batch_size)

    def dealing_gain(self, plan: Plan, first: int) -> float:
        return self._dealer.gain(plan, first)

    @cached_property
    def _dealer(self) -> Dealer:
        return Dealer(self._config, self._model, self._data)

    def _in_order(self, layout: Layout, first: int, rows: int) -> Dealt:
        start = layout.global_batch_size // layout.mesh.dp * self._replica
        return Dealt(self._data.read(first + start, rows), np.arange(start, start + rows), ())


def _row_share(layout: Layout, rows: Dealt, count: int) -> Share:
    sequences = rows.sequences
    if count < layout.global_batch_size:
        labels = np.where(rows.global_indices[:, None] < count, sequences.labels, IGNORED)
        sequences = sequences._replace(labels=labels)
    indices = rows.global_indices.tolist()

    load = ReplicaLoad(
        microbatches=len(indices) // layout.micro_batch_size,
        document_tokens=int(unpadded_lengths(sequences).sum()),
        computed_tokens=sequences.tokens.size,
        trained_tokens=int(np.count_nonzero(sequences.labels != IGNORED)),
        microbatch_costs=rows.microbatch_costs,
    )
    if layout.slices:
        costs = tuple(cost for cost in rows.microbatch_costs for _ in layout.slices)
        trees = row_slices(sequences, layout.slices, indices)
        return _tree_share(trees, replace(load, microbatches=len(trees), microbatch_costs=costs))

    def batches(device: torch.device, dropout_seed: DropoutSeed) -> list[Batch]:
        return microbatches(sequences, layout.micro_batch_size, device, dropout_seed, indices)

    return Share(batches, load)


def _tree_share(trees: list[TokenTree], load: ReplicaLoad) -> Share:
    for tree in trees:  # these are cached, which takes this work off the thread that trains
        _ = tree.labels, tree.positions

    def batches(device: torch.device, dropout_seed: DropoutSeed) -> list[Batch]:
        return [tree_batch(tree, device, dropout_seed) for tree in trees]

    return Share(batches, replace(load, parents=tuple(tree.parent for tree in trees)))


class TreeFeed(Feed):
    """The number and the lengths of the microbatches follow the step's examples."""

    def training(self, layout: Layout, first: int, count: int) -> Share:
        batching = layout.batching or self._within_rows(layout)
        replica = self._replica
        column = loss_of(self._config.loss).skipped_without
        examples, skipped = without_skipped(self._data.read_examples(first, count), column)
        step = lay_out(examples, batching, layout.mesh.dp)
        trees = step.microbatches(replica)
        if self._stage == layout.schedule.placement[-1]:  # only the head reads columns
            for tree in trees:
                _ = tree.targets.columns
        sizes = sizes_of(step)[:, replica].T
        costs = sizes @ [1, batching.pair_cost, batching.target_cost]
        load = ReplicaLoad(
            microbatches=step.count,
            document_tokens=int(step.document_tokens[replica].sum()),
            computed_tokens=int(step.tokens[replica].sum()),
            trained_tokens=int(step.trained_tokens[replica].sum()),
            microbatch_costs=tuple(costs.tolist()),
            microbatch_sizes=sizes.tolist(),
        )
        return _tree_share(trees, load).counting(0 if replica else skipped)

    def probe(self, layout: Layout) -> Probe:
        return Probe(max(1, layout.global_batch_size // _PROBED_SHARE), is_per_replica=False)

    def probed(self, layout: Layout, first: int) -> Share:
        """A microbatch holds similar documents, so the step's first sequences are laid out anew."""
        return self.training(layout, first, self.probe(layout).sequences)

    def _within_rows(self, layout: Layout) -> Batching:
        """Chats may be held out of a run on text. They get microbatches as long as its own."""
        return Batching(
            microbatches=1,
            max_tokens=max(layout.slices or [layout.micro_batch_size * self._config.data.seq_len]),
            length_multiple=_ROUNDING * layout.mesh.cp * layout.mesh.tp,
            share_prefixes=self._config.schedule.share_prefixes and self._model.can_share,
            open_trunks=layout.schedule.lead.trunks,
            slices=bool(layout.slices),
        )


def feed_for(config: Config, model: ModelSpec, data: Dataset, layout: Layout, rank: int) -> Feed:
    form = TreeFeed if layout.batching or data.has_examples else RowFeed
    return form(config, model, data, layout.mesh.place(rank))
