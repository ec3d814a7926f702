"""What training reads."""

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
        """What must stay the same for position n to hold the same sequence, by config key."""

    @property
    def provenance(self) -> dict[str, str]:
        """What a checkpoint stores: the fingerprint, and what it takes to put a change in words."""

    @property
    def summary(self) -> Sequence[str]:
        """Sentences that say which files and how many tokens are used."""

    @property
    def has_chats(self) -> bool:
        """Whether any source of the training data holds chats."""

    def sample(self, count: int) -> "Dataset":
        """At most `count` distinct sequences, always the same, spread over sources and files."""

    @property
    def epoch_length(self) -> int:
        """In sequences."""

    def read(self, first: int, count: int) -> Sequences:
        """Sequences `first` to `first + count` of the endless stream of epochs."""
