"""Gathers rollouts into groups, and works out their advantages."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from typing import IO

import numpy as np

from trainer.config.cache import cache_dir
from trainer.data.answers.answer import Answer
from trainer.data.answers.rollouts import check_group_size
from trainer.data.records.demand import REWARD
from trainer.data.records.ledger import Issue, Ledger
from trainer.data.store.cache import writing
from trainer.losses.loss import ADVANTAGE

_EPSILON = 1e-4


class Neighbours:
    """Gathers consecutive rollouts that have the same prompt."""

    def __init__(self) -> None:
        self._group: list[Answer] = []
        self._prompt = 0

    def add(self, rollout: Answer) -> list[Answer]:
        """Return the group that ends before this rollout, if one does."""
        prompt = rollout.prompt_key()
        ended = [] if prompt == self._prompt else self.close()
        self._prompt = prompt
        self._group.append(rollout)
        check_group_size(len(self._group))
        return ended

    def close(self) -> list[Answer]:
        group = self._group
        self._group = []
        return group


class NamedGroups:
    """Gathers rollouts by the name of their group, wherever in the source they stand. Until that
    ends they wait in a file, so that memory holds only their places.

    Samplers often number each round's groups anew. So a name that comes back after other records
    is the same group only if it comes with one of that group's prompts.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._file: IO[bytes] | None = None
        self._offsets: list[array[int]] = []  # of each group's rollouts
        self._numbers: dict[int, int] = {}  # of the groups, by a hash of a name and a prompt
        self._names: set[str] = set()
        self._previous = ("", -1)  # the last rollout's name and file
        self._number = 0  # and its group

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, rollout: Answer, name: str) -> None:
        key = hash((name, rollout.prompt_key()))
        if key in self._numbers:
            self._number = self._numbers[key]
        elif self._previous != (name, rollout.origin.file):
            if name in self._names:
                self._ledger.count(Issue.NAME_REUSED)
            self._number = len(self._offsets)
            self._offsets.append(array("q"))
        self._numbers[key] = self._number
        self._names.add(name)
        self._previous = name, rollout.origin.file
        offsets = self._offsets[self._number]
        check_group_size(len(offsets) + 1)
        with writing():
            # It has no name, so it goes with this object, and nothing else can write to it.
            self._file = self._file or tempfile.TemporaryFile(dir=cache_dir())  # noqa: SIM115
            offsets.append(self._file.tell())
            pickle.dump(rollout, self._file)

    def __iter__(self) -> Iterator[list[Answer]]:
        """Yield the groups in the order of their first rollouts, once."""
        if self._file is None:
            return
        with self._file as file:
            with writing():
                file.flush()
            for offsets in self._offsets:
                yield [_read(file, offset) for offset in offsets]


def _read(file: IO[bytes], offset: int) -> Answer:
    file.seek(offset)
    rollout: Answer = pickle.load(file)
    return rollout


def with_advantages(group: list[Answer]) -> list[Answer]:
    """Give each rollout its reward's distance from the group's mean, in standard deviations,
    unless the records have advantages of their own."""
    _check_alike(group)
    if ADVANTAGE in group[0].values or REWARD not in group[0].values:
        return group
    rewards = np.array([rollout.values[REWARD] for rollout in group])
    advantages = np.zeros(len(group))
    if np.ptp(rewards):  # The mean of equal rewards may differ from them by rounding.
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + _EPSILON)
    return [
        rollout._replace(values=rollout.values | {ADVANTAGE: advantage})
        for rollout, advantage in zip(group, advantages.tolist(), strict=True)
    ]


def _check_alike(group: list[Answer]) -> None:
    def shapes(rollout: Answer) -> set[tuple[str, bool]]:
        return {(name, isinstance(value, list)) for name, value in rollout.values.items()}

    first = shapes(group[0])
    for rollout in group[1:]:
        if unlike := shapes(rollout) ^ first:
            raise rollout.origin.error(
                f"the rollout differs from the first of its group ({group[0].origin.place}) in "
                f"whether or how it has {min(unlike)[0]!r}. Give that to all of them, or to none."
            )
