"""Steps sampled from the data, and the bounds on all its other steps."""

from collections.abc import Sequence
from functools import cache, cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainer.config.batch import resolve_batch
from trainer.config.schema import Config
from trainer.data.documents import Document, Example
from trainer.data.sequences import Dataset
from trainer.data.tree.batching import Batching
from trainer.data.tree.skipping import Step, without_skipped
from trainer.data.tree.step import StepLayout, StepTree
from trainer.losses.loss import Loss
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec

_MOST_STEPS = 8
# No further step is sampled after so many tokens or sequences.
_ENOUGH_TOKENS = 2**21
_ENOUGH_SEQUENCES = 1024


class DataBounds(NamedTuple):
    """What no step exceeds. A document's last token is only a label, and does not count."""

    longest_document: int
    most_tokens: int  # that one microbatch of a whole step would compute
    most_document_tokens: int
    largest_example: int = 0  # where the loss keeps each in one microbatch

    @property
    def indivisible(self) -> int:
        """The most tokens that no cut between documents divides."""
        return max(self.longest_document, self.largest_example)


class Sample:
    """Each step is sorted once, and is then cut under every batching that the search weighs."""

    def __init__(
        self, steps: Sequence[Step], shares: bool, bounds: DataBounds, whole_examples: bool = False
    ) -> None:
        self._steps = steps
        self.shares = shares
        self.whole_examples = whole_examples
        self.bounds = bounds
        self.global_batch_size = len(steps[0])
        self.trees = [StepTree(step, shares, whole_examples) for step in steps]
        self.layout = cache(StepLayout)

    def layouts(self, batching: Batching, replicas: int) -> list[StepLayout]:
        return [self.layout(tree, batching, replicas) for tree in self.trees]

    @cached_property
    def documents(self) -> float:
        return fmean(len(tree.nodes) for tree in self.trees)

    @cached_property
    def pieces(self) -> float:
        """The most microbatches that a step can fill."""
        return fmean(len(tree.openers) for tree in self.trees)

    @cached_property
    def document_tokens(self) -> float:
        return fmean(int(tree.nodes.sum()) for tree in self.trees)

    @cached_property
    def distinct_tokens(self) -> float:
        """What sharing would leave of a step, also where this job does not share."""
        trees = self.trees if self.shares else [StepTree(step, True) for step in self._steps]
        return fmean(tree.distinct_tokens for tree in trees)

    @cached_property
    def prefix_tokens(self) -> float:
        """What a document shares with the one before it, on average."""
        return fmean(int(tree.shared.sum()) for tree in self.trees) / max(1, self.documents)

    @property
    def has_split_chats(self) -> bool:
        return any(len(tree.nodes) > len(tree.examples) for tree in self.trees)


class AssumedSample(Sample):
    """Stands in for data that is not at hand: each sequence is one document or one pair.

    The documents have so many `tokens`, are trained throughout and share nothing.
    """

    def __init__(self, sequences: int, tokens: int, shares: bool, loss: Loss) -> None:
        documents = 2 if loss.example == "pair" else 1
        whole_examples = loss.needs_whole_examples
        document = Document(np.zeros(tokens + 1, np.int32), np.ones(tokens + 1, bool))
        step = [[Example.of([document] * documents)]] * sequences
        total = sequences * documents * tokens
        bounds = DataBounds(tokens, total, total, documents * tokens * whole_examples)
        super().__init__([step], False, bounds, whole_examples)
        self.shares = shares
        self.distinct_tokens = total


class _Data:
    """The data that a job is planned for: the held-out sets, if it trains nothing."""

    def __init__(self, config: Config, model: ModelSpec, trains: bool) -> None:
        from trainer.data import peeking  # most plans need none of the data's imports

        self.has_examples = peeking.has_examples(config, trains)
        self._loss = loss_of(config.loss)
        self._sets: list[Dataset] = []
        self._held_out: list[Dataset] = []
        self._longest = min(config.data.seq_len, config.data.max_len or config.data.seq_len)
        if self.has_examples:
            held_out = [s for s in peeking.peek_held_out(config, model.vocab) if s.has_examples]
            found = [peeking.peek_data(config, model.vocab)] if trains else held_out
            if sets := [each for each in found if each]:
                self._sets = sets
                self._held_out = held_out
                self._longest = max(each.longest_document for each in (*sets, *held_out)) - 1
        self.sample = cache(self._sample)

    def _sample(self, size: int, shares: bool) -> Sample:
        if not self._sets:
            return AssumedSample(size, self._longest, shares, self._loss)
        whole = self._loss.needs_whole_examples
        examples = (each.most_tokens(1, shares) for each in (*self._sets, *self._held_out))
        bounds = DataBounds(
            self._longest,
            max(each.most_tokens(size, shares) for each in self._sets),
            max(each.most_tokens(size, False) for each in self._sets),
            max(examples) if whole else 0,
        )
        steps = _spread_steps(self._sets[0], size)
        computed = (without_skipped(step, self._loss.skipped_without)[0] for step in steps)
        busy = [step for step in computed if any(each.size for some in step for each in some)]
        return Sample(busy or steps, shares, bounds, whole)


# The search asks hundreds of times, and each look at the data would list its files.
_seen: dict[str, _Data] = {}


def forget_data() -> None:
    """Look at the data anew from here on, since it may have changed or been prepared."""
    _seen.clear()


def _data(config: Config, model: ModelSpec) -> _Data | None:
    data = config.data
    has_files = data.path or data.dataset or data.eval_path
    if not (model.backend.supports_trees and (has_files or not loss_of(config.loss).takes_rows)):
        return None
    trains = any(param.trainable for param in model.params.values())
    if (key := repr((data, config.model, config.loss, config.train.seed, trains))) not in _seen:
        _seen[key] = _Data(config, model, trains)
    return _seen[key] if _seen[key].has_examples else None


def has_examples(config: Config, model: ModelSpec) -> bool:
    """Whether the job's steps are trees, and not rows."""
    return _data(config, model) is not None


def with_batch_settled(config: Config, model: ModelSpec, dp: int) -> Config:
    return resolve_batch(config, dp, has_examples(config, model))


def sample_of(config: Config, model: ModelSpec, dp: int) -> Sample | None:
    """Return None where the steps are rows. The global batch may depend on `dp`."""
    if not (data := _data(config, model)):
        return None
    size = resolve_batch(config, dp, True).train.global_batch_size
    return data.sample(size, config.schedule.share_prefixes and model.can_share)


def _spread_steps(data: Dataset, size: int) -> list[Step]:
    """Take steps from all over the epoch, since data that is not shuffled may be sorted."""
    steps: list[Step] = [data.read_examples(0, size)]
    tokens = sum(example.size for sequence in steps[0] for example in sequence)
    count = min(_MOST_STEPS, 1 + _ENOUGH_TOKENS // max(1, tokens), 1 + _ENOUGH_SEQUENCES // size)
    stride = max(1, data.epoch_length // size // count) * size
    return steps + [data.read_examples(n * stride, size) for n in range(1, count)]
