"""What every unit receives beside the hidden state."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.data.sequences import IGNORED, Sequences
from trainer.data.tree.microbatch import TokenTree
from trainer.losses.loss import Examples, Targets

T = TypeVar("T")
Kept = dict[Hashable, tuple[Tensor, ...]]


def seed_of(*key: object) -> int:
    """A seed that depends on the key alone, on every host and in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy values from the host without making it wait."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Documents:
    """The documents of a packed microbatch, over its tokens laid end to end.

    For a tree they are its chains, and then the tokens that round its length up.
    """

    lengths: list[int]
    edges: Tensor  # int32, on the device


class Origin(NamedTuple):
    """Where a run of tokens comes from."""

    sequence: int  # its index in the global batch
    offset: int  # with that sequence's documents end to end
    length: int


@dataclass(frozen=True)
class Batch:
    """One microbatch. The three tensors are (sequences, seq_len), or (1, tokens) for a tree."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor
    documents: Documents | None = None  # None where each sequence is one document
    dropout_seed: tuple[int, int] | None = None  # seed and step; None turns dropout off
    global_indices: Sequence[int] = ()  # of its sequences; by default from 0 on
    supervised: Sequence[int] = ()  # the number of targets in each row
    max_documents: int = 1  # of any replica in this microbatch, where that matters
    whole: "Batch | None" = None  # under cp, the microbatch of which this is a run of positions
    start: int = 0  # where that run starts
    host_rows: Targets | None = None  # a copy of the targets of rows
    tree: TokenTree | None = None  # on the host, and whole also under cp
    origins: Sequence[Origin] = ()  # of a tree's chains. Dropout's masks follow them
    skipped_targets: int = 0  # of documents that count in the loss's mean, but are not computed
    kept: Kept | None = None  # by this rank's units, from turn to turn of a tree that is decoding
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def shares(self) -> bool:
        """Whether any chain attends to tokens before its own."""
        return self.tree is not None and bool(self.tree.depths[np.diff(self.tree.edges) > 0].any())

    @property
    def parent(self) -> int:
        """The nearest trunk whose backward must wait for this microbatch's, or -1."""
        return -1 if self.tree is None else self.tree.parent

    def derived(self, make: Callable[..., T], *args: Hashable) -> T:
        """`make(tree, device, *args)`, which is called once for all the units that ask for it."""
        if (make, args) not in self._derived:
            self._derived[make, args] = make(self.tree, self.tokens.device, *args)
        return self._derived[make, args]

    @property
    def first(self) -> int:
        return self.global_index(0)

    def global_index(self, sequence: int) -> int:
        return self.global_indices[sequence] if self.global_indices else sequence

    def part(self, parts: int, number: int) -> "Batch":
        """The run of positions that one cp rank works on."""
        if parts == 1:
            return self
        size = self.tokens.shape[1] // parts
        own = slice(number * size, (number + 1) * size)
        names = "tokens", "labels", "positions"
        tensors = {name: getattr(self, name)[:, own].contiguous() for name in names}
        return replace(self, **tensors, whole=self, start=own.start)

    def own(self, whole: Tensor) -> Tensor:
        """This batch's part of a (sequences, seq_len, …) tensor, with its tokens end to end."""
        return whole[:, self.start : self.start + self.tokens.shape[1]].flatten(0, 1)

    def targets(self) -> Targets:
        """An entry for each of a row's tokens, or for each target of a whole tree's documents."""
        if self.tree is not None:
            return self.derived(tree_targets)
        documents = (self.positions.flatten() == 0).cumsum(0) - 1
        return Targets(self.labels.flatten() != IGNORED, documents)

    def host_targets(self) -> Targets:
        """A copy of `targets()` that can be read without waiting for the device."""
        if self.tree is not None and not self.tokens.is_cpu:
            return tree_targets(self.tree, torch.device("cpu"))
        return self.host_rows or self.targets()

    @cached_property
    def unpadded(self) -> Tensor:
        """False for the zeros that fill a sequence up, and for a sequence with no target."""
        if self.tree is not None:
            index = torch.arange(self.tokens.shape[1], device=self.tokens.device)
            return index[None] < int(self.tree.edges[-1]) - self.start
        targets = self.labels != IGNORED
        later = (targets | (self.tokens != 0)).flip(1).cumsum(1).flip(1)
        return (later > 0) & targets.any(1, keepdim=True)

    def keep_mask(self, shape: tuple[int, ...], dropout: float, *key: object) -> Tensor:
        """Dropout's mask, drawn per sequence so that no layout changes it."""
        mask = self.tokens.new_empty((len(self.tokens), *shape), dtype=torch.bool)
        for n, row in enumerate(mask):
            self._draw(row, dropout, self.global_index(n), *key)
        return mask

    def stream_mask(self, seq_len: int, features: int, dropout: float, name: str) -> Tensor:
        """Dropout's mask for the hidden state of the whole microbatch, also under cp.

        A tree's token gets the mask that it would have in a row. Past `seq_len` tokens, a sequence
        draws a further page of the same size.
        """
        if self.tree is None and not self.origins:
            return self.keep_mask((seq_len, features), dropout, name)

        @lru_cache(1)
        def page(sequence: int, number: int) -> Tensor:
            drawn = self.tokens.new_empty((seq_len, features), dtype=torch.bool)
            return self._draw(drawn, dropout, sequence, name, *([number] if number else []))

        tokens = (self.whole or self).tokens
        mask = tokens.new_ones((tokens.shape[1], features), dtype=torch.bool)
        filled = 0
        for sequence, offset, length in self.origins:
            for number in range(offset // seq_len, (offset + length - 1) // seq_len + 1):
                first = offset - number * seq_len
                run = page(sequence, number)[max(0, first) : first + length]
                mask[filled : filled + len(run)] = run
                filled += len(run)
        return mask[None]

    def _draw(self, mask: Tensor, dropout: float, *key: object) -> Tensor:
        generator = torch.Generator(self.tokens.device)
        generator.manual_seed(seed_of(self.dropout_seed, *key))
        return mask.bernoulli_(1 - dropout, generator=generator)


def tree_targets(tree: TokenTree, device: torch.device) -> Targets:
    """They are in the order of `tree.targets`."""
    origins = tree.targets
    order = np.argsort(origins.documents, kind="stable")
    lengths = np.bincount(origins.documents)
    firsts = order[np.cumsum(lengths) - lengths]
    sizes = np.unique(origins.examples[firsts], return_counts=True)[1]
    indices = to_device(np.concatenate([origins.documents, order, firsts]), device)
    documents, order_there, firsts_there = indices.split([len(order), len(order), len(firsts)])
    return Targets(
        supervised=torch.ones_like(documents, dtype=torch.bool),
        documents=documents,
        columns={name: to_device(values, device) for name, values in origins.columns.items()},
        examples=Examples(
            sizes.tolist(), lengths.tolist(), order_there, firsts_there, origins.column_names
        ),
    )


def tree_batch(
    tree: TokenTree, device: torch.device, dropout_seed: tuple[int, int] | None = None
) -> Batch:
    columns = to_device(np.stack([tree.tokens, tree.labels, tree.positions])[:, None], device)
    edges = np.unique(np.append(tree.edges, len(tree))).astype(np.int32)
    chains = tree.origins.sequences, tree.origins.offsets + tree.depths, np.diff(tree.edges)
    return Batch(
        tokens=columns[0],
        labels=columns[1],
        positions=columns[2],
        documents=Documents(np.diff(edges).tolist(), to_device(edges, device)),
        dropout_seed=dropout_seed,
        tree=tree,
        origins=[Origin(*chain) for chain in np.column_stack(chains).tolist() if chain[2]],
    )


def microbatches(
    sequences: Sequences,
    size: int,
    device: torch.device,
    dropout_seed: tuple[int, int] | None = None,
    global_indices: Sequence[int] | int = 0,
) -> list[Batch]:
    """`global_indices` has each sequence's index in the global batch, or the first of a run."""
    whole = to_device(np.stack(sequences), device)
    if isinstance(global_indices, int):
        global_indices = range(global_indices, global_indices + len(sequences.tokens))
    is_target = sequences.labels != IGNORED
    supervised = is_target.sum(1).tolist()
    batches = []
    for start in range(0, len(sequences.tokens), size):
        positions = sequences.positions[start : start + size]
        edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        packed = len(edges) > len(positions) + 1
        documents = Documents(np.diff(edges).tolist(), to_device(edges, device)) if packed else None
        own = whole[:, start : start + size]
        at, targets = (
            tuple(map(int, each[start : start + size])) for each in (global_indices, supervised)
        )
        on_host = Targets(
            supervised=torch.from_numpy(is_target[start : start + size].ravel()),
            documents=torch.from_numpy(np.cumsum(positions == 0) - 1),
        )
        batches.append(
            Batch(own[0], own[1], own[2], documents, dropout_seed, at, targets, host_rows=on_host)
        )
    return batches
