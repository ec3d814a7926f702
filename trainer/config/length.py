"""The batch size of each step and the length of a run, worked out from its config."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from trainer.config.schema import Config, DataConfig, TrainConfig


@dataclass(frozen=True)
class RunLength:
    steps: int  # the number of the last step
    tokens: int  # trained on by the end of that step
    limit: str  # the key of `train` that ends the run: steps, tokens or epochs


def stated_length(data: DataConfig) -> tuple[str, int]:
    """Return the key that asks the model for the most positions, and their number."""
    if data.max_len and data.max_len > data.seq_len:
        return "data.max_len", data.max_len
    return "data.seq_len", data.seq_len


def batch_size_at(train: TrainConfig, step: int) -> int:
    """Return the global batch size of a step. Steps count from 1."""
    return next(size for last_step, size in _phases(train) if step <= last_step)


def sequences_left(train: TrainConfig, step: int, last_step: int) -> int:
    """Return how many sequences the steps after `step` hold, up to and including `last_step`."""
    return sum(size * count for size, count in steps_by_size(train, step, last_step).items())


def last_sequence(train: TrainConfig, epoch_length: int | None) -> int | None:
    """Return how many sequences `train.epochs` allows in all, if that is set and known."""
    if train.epochs is None or epoch_length is None:
        return None
    return math.ceil(Fraction(str(train.epochs)) * epoch_length)


def run_length(
    config: Config,
    epoch_length: int | None = None,
    step: int = 0,
    sequences: int = 0,
    tokens: int = 0,
    counted: Callable[[int, int], int] | None = None,
) -> RunLength | None:
    """Return where a run ends that has come as far as `step`, `sequences` and `tokens`.

    The first of train.steps, train.tokens and train.epochs to be reached ends it. `epoch_length`
    is in sequences, and without it train.epochs is left out. With no limit the result is None.
    `counted` is the data's `counted_tokens`. Without it, each sequence counts for data.seq_len.
    """
    train = config.train
    seq_len = config.data.seq_len

    def tokens_after(count: int) -> int:
        return tokens + (counted(sequences, count) if counted else count * seq_len)

    last_steps = {}
    if train.steps is not None:
        last_steps["steps"] = train.steps
    if train.tokens is not None:
        most = math.ceil(Fraction(train.tokens - tokens) / seq_len)
        wanted = bisect_left(range(most), train.tokens, key=tokens_after)
        last_steps["tokens"] = _step_that_reaches(train, step, wanted)
    if (end := last_sequence(train, epoch_length)) is not None:
        last_steps["epochs"] = _step_that_reaches(train, step, end - sequences)
    if not last_steps:
        return None
    limit = min(last_steps, key=last_steps.__getitem__)
    read = sequences_left(train, step, last_steps[limit])
    if end is not None:  # only train.epochs cuts its last batch short
        read = min(read, max(0, end - sequences))
    return RunLength(last_steps[limit], tokens_after(read), limit)


def _phases(train: TrainConfig) -> list[tuple[float, int]]:
    """Return the last step and the global batch size of each phase. The final one has no end."""
    assert train.global_batch_size, "the batch is not resolved yet"
    ramp = [(last_step, size) for last_step, size in train.batch_ramp or ()]
    return [*ramp, (math.inf, train.global_batch_size)]


def steps_by_size(train: TrainConfig, step: int, last_step: int) -> dict[int, int]:
    """Return how many of the steps after `step` have each global batch size."""
    counts: dict[int, int] = {}
    for phase_end, size in _phases(train):
        if (count := int(min(phase_end, last_step)) - step) > 0:
            counts[size] = counts.get(size, 0) + count
            step += count
    return counts


def _step_that_reaches(train: TrainConfig, step: int, sequences: int) -> int:
    """Return the step by which so many more sequences are read, counting from after `step`."""
    for last_step, size in _phases(train):
        count = int(max(0, min(last_step - step, math.ceil(Fraction(sequences, size)))))
        step = step + count
        sequences = sequences - count * size
    return step
