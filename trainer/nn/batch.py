"""What every unit receives beside the hidden state."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainer.data.sequences import IGNORED, Sequences
from trainer.losses.loss import Targets


def seed_of(*key: object) -> int:
    """A seed that depends on the key alone, on every host and in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Documents:
    """The documents of a packed microbatch, over its tokens laid end to end."""

    lengths: list[int]
    edges: Tensor  # int32, on the device


@dataclass(frozen=True)
class Batch:
    """One microbatch. The three tensors are (sequences, seq_len)."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor
    documents: Documents | None = None  # None where each sequence is one document
    dropout_seed: tuple[int, int] | None = None  # seed and step; None turns dropout off
    global_indices: Sequence[int] = ()  # of its sequences; by default from 0 on
    supervised: Sequence[int] = ()  # the number of targets in each sequence
    max_documents: int = 1  # of any replica in this microbatch, where that matters
    whole: "Batch | None" = None  # under cp, the microbatch of which this is a run of positions
    start: int = 0  # where that run starts
    host_targets: Targets | None = None  # a copy that can be read without waiting for the device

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
        return Targets(self.labels.flatten() != IGNORED, self.positions.flatten())

    @cached_property
    def unpadded(self) -> Tensor:
        """False for the zeros that fill a sequence up, and for a sequence with no target."""
        targets = self.labels != IGNORED
        later = (targets | (self.tokens != 0)).flip(1).cumsum(1).flip(1)
        return (later > 0) & targets.any(1, keepdim=True)

    def keep_mask(self, shape: tuple[int, ...], dropout: float, *key: object) -> Tensor:
        """Dropout's mask, drawn per sequence so that no layout changes it."""
        device = self.tokens.device
        mask = torch.empty((len(self.tokens), *shape), dtype=torch.bool, device=device)
        generator = torch.Generator(device)
        for n, row in enumerate(mask):
            generator.manual_seed(seed_of(self.dropout_seed, self.global_index(n), *key))
            row.bernoulli_(1 - dropout, generator=generator)
        return mask


def microbatches(
    sequences: Sequences,
    size: int,
    device: torch.device,
    dropout_seed: tuple[int, int] | None = None,
    global_indices: Sequence[int] | int = 0,
) -> list[Batch]:
    """`global_indices` has each sequence's index in the global batch, or the first of a run."""

    def move(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )

    whole = move(np.stack(sequences))
    if isinstance(global_indices, int):
        global_indices = range(global_indices, global_indices + len(sequences.tokens))
    is_target = sequences.labels != IGNORED
    supervised = is_target.sum(1).tolist()
    batches = []
    for start in range(0, len(sequences.tokens), size):
        positions = sequences.positions[start : start + size]
        edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        packed = len(edges) > len(positions) + 1
        documents = Documents(np.diff(edges).tolist(), move(edges)) if packed else None
        own = whole[:, start : start + size]
        at, targets = (
            tuple(map(int, each[start : start + size])) for each in (global_indices, supervised)
        )
        columns = (is_target[start : start + size], positions)
        on_host = Targets(*(torch.from_numpy(column.ravel()) for column in columns))
        batches.append(
            Batch(
                own[0], own[1], own[2], documents, dropout_seed, at, targets, host_targets=on_host
            )
        )
    return batches
