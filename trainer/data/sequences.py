"""The interface through which training reads its data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.data.documents import Example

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

    @property
    def has_examples(self) -> bool:
        """Whether its steps are examples, which are laid out as a tree. Otherwise they are rows."""

    @property
    def longest_document(self) -> int:
        """A bound on a document's tokens. The last is only a label, and takes no position."""

    def most_tokens(self, count: int, shared: bool = True) -> int:
        """Bound the tokens of any `count` consecutive sequences: the distinct ones of each
        example, or without `shared` those of all documents."""

    def counted_tokens(self, first: int, count: int) -> int:
        """Return what these sequences count for in `train.tokens`: `data.seq_len` each, or the
        size of a chat that is too long for that."""

    def sample(self, count: int) -> "Dataset":
        """Return a fixed sample of at most `count` sequences, spread over sources and files."""

    def distinct(self, first: int, count: int) -> "Dataset":
        """Return a set whose epoch has each of these sequences once."""

    def annotated(self, annotate: Callable[[Example], Example]) -> "Dataset":
        """Return the same data, whose examples pass through `annotate` as they are read."""

    @property
    def epoch_length(self) -> int:
        """The number of sequences in one epoch."""

    def read(self, first: int, count: int) -> Sequences:
        """Return sequences `first` to `first + count` of the endless stream of epochs.

        Examples are given as their documents end to end, so those rows may be wider than `seq_len`.
        """

    def read_examples(self, first: int, count: int) -> list[list[Example]]:
        """Return the examples of each of those sequences. Each document of text is one."""
