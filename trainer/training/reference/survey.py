"""Lists the distinct examples that a job will read. The ranks share the reading."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from trainer.checkpoint.collective_io import on_all
from trainer.data.documents import Counts, Example
from trainer.data.sequences import Dataset
from trainer.losses.distill import TopK
from trainer.parallel.world import World
from trainer.training.reference.store import example_key, rows_of


class Survey(NamedTuple):
    """Each array has a value for each example, in the order in which they are first read."""

    sequences: Counts  # the number of its sequence, with the sets end to end
    places: Counts  # in that sequence
    keys: Counts
    rows: Counts  # of its results
    sizes: Counts  # its distinct tokens
    longest: Counts  # of its documents, in positions
    largest_ids: Counts

    def select(self, which: np.ndarray | slice) -> "Survey":
        return Survey(*(column[which] for column in self))

    def rounds(self, tokens: int) -> Iterator["Survey"]:
        """Yield runs of examples with at most so many tokens, or else a single example."""
        ends = np.cumsum(self.sizes)
        start = 0
        while start < len(ends):
            room = ends[start] - self.sizes[start] + tokens
            stop = max(start + 1, int(ends.searchsorted(room, "right")))
            yield self.select(slice(start, stop))
            start = stop


class Sets:
    """One epoch of each of several data sets, end to end."""

    def __init__(self, sets: Sequence[Dataset]) -> None:
        self._sets = sets
        self._starts = list(accumulate((each.epoch_length for each in sets), initial=0))
        self.length = self._starts[-1]

    def sequence(self, number: int) -> list[Example]:
        which = bisect_right(self._starts, number) - 1
        return self._sets[which].read_examples(number - self._starts[which], 1)[0]

    def examples(self, listed: Survey) -> list[Example]:
        found: list[Example] = []
        pairs = zip(listed.sequences.tolist(), listed.places.tolist(), strict=True)
        for number, own in groupby(pairs, key=lambda pair: pair[0]):
            examples = self.sequence(number)
            found += [examples[place] for _, place in own]
        return found


def survey(world: World, sets: Sets, top: TopK | None) -> Survey:
    """Every rank calls this, and gets the same result."""
    own = []

    def read_share() -> None:
        for number in range(world.rank, sets.length, world.size):
            world.doing("listing the examples that the run will read")
            for place, example in enumerate(sets.sequence(number)):
                if example.size:
                    longest = example.lengths.max() - 1
                    sizes = rows_of(example, top), example.size, longest, example.tails.max()
                    own.append((number, place, example_key(example), *sizes))

    on_all(world, read_share)
    world.doing("waiting for the other ranks to list their examples")
    table = np.concatenate(
        world.all_gather(np.array(own, np.int64).reshape(-1, len(Survey._fields)))
    )
    whole = Survey(*table[np.argsort(table[:, 0], kind="stable")].T)
    return whole.select(np.sort(np.unique(whole.keys, return_index=True)[1]))
