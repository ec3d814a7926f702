"""What every unit receives beside the hidden state."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.data.sequences import Sequences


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
    draw: tuple[int, int] | None = None  # seed and step; None turns dropout off
    first: int = 0  # the place of its first sequence in the global batch

    def keep_mask(self, shape: tuple[int, ...], dropout: float, *key: object) -> Tensor:
        """Dropout's mask, drawn per sequence so that no layout changes it."""
        device = self.tokens.device
        mask = torch.empty((len(self.tokens), *shape), dtype=torch.bool, device=device)
        generator = torch.Generator(device)
        for n, row in enumerate(mask):
            generator.manual_seed(seed_of(self.draw, self.first + n, *key))
            row.bernoulli_(1 - dropout, generator=generator)
        return mask


def microbatches(
    sequences: Sequences,
    size: int,
    device: torch.device,
    draw: tuple[int, int] | None = None,
    first: int = 0,
) -> list[Batch]:
    def move(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )

    whole = move(np.stack(sequences))
    batches = []
    for start in range(0, len(sequences.tokens), size):
        positions = sequences.positions[start : start + size]
        edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        packed = len(edges) > len(positions) + 1
        documents = Documents(np.diff(edges).tolist(), move(edges)) if packed else None
        own = whole[:, start : start + size]
        batches.append(Batch(own[0], own[1], own[2], documents, draw, first + start))
    return batches
