"""The interface through which training reads its data."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100


class Sequences(NamedTuple):
    """Three arrays of shape (sequences, seq_len)."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # the next token, or IGNORED where it is not trained on
    positions: NDArray[np.int64]  # attention starts anew wherever this is 0, as in every column 0


class Dataset(Protocol):
    @property
    def fingerprint(self) -> dict[str, str]:
        """All that decides which sequence stands at which position, by config key."""

    @property
    def provenance(self) -> dict[str, str]:
        """The fingerprint, with the facts that explain a change in it. Checkpoints store this."""

    @property
    def summary(self) -> Sequence[str]:
        """Sentences that say which files and how many tokens are used."""

    @property
    def has_chats(self) -> bool:
        """Whether any source of the training data holds chats."""

    def sample(self, count: int) -> "Dataset":
        """Return a fixed sample of at most `count` sequences, spread over sources and files."""

    @property
    def epoch_length(self) -> int:
        """The number of sequences in one epoch."""

    def read(self, first: int, count: int) -> Sequences:
        """Return sequences `first` to `first + count` of the endless stream of epochs."""
