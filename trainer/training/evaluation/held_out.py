"""Measures the loss on each held-out set, or on a fixed sample of it."""

import hashlib
from collections.abc import Mapping

from trainer.config.schema import Config, LossConfig
from trainer.data.sampling import sample_size
from trainer.data.sequences import Dataset
from trainer.engine.engine import Engine
from trainer.losses.loss import REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS
from trainer.losses.registry import loss_of
from trainer.losses.sums import LossSums
from trainer.models.units import ModelSpec
from trainer.training.feeds import Feed, feed_for

_RECOMPUTED = {REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS}  # another mesh may round them otherwise


def samples(sets: Mapping[str, Dataset], config: Config, run_batch_size: int) -> dict[str, Dataset]:
    """Return the sample of each set. `train.eval_batches` counts batches of `run_batch_size`."""
    wanted = sample_size(config.train.eval_batches, run_batch_size)
    return {name: whole.sample(wanted) for name, whole in sets.items()}


def digest(sets: Mapping[str, Dataset], loss: LossConfig) -> str:
    """Identify what `eval/loss` measures, whatever the sets are called and where they lie."""
    is_plain = loss_of(loss).takes_rows

    def of_sequence(data: Dataset, number: int) -> bytes:
        parts = list(data.read(number, 1))
        for example in () if is_plain else data.read_examples(number, 1)[0]:
            columns = {**example.columns, **example.token_columns}
            parts += [columns[name] for name in sorted(columns.keys() - _RECOMPUTED)]
        return hashlib.sha256(b"".join(map(bytes, parts))).digest()

    hashes = (of_sequence(each, n) for each in sets.values() for n in range(each.epoch_length))
    settings = b"" if is_plain else repr(loss).encode()
    return hashlib.sha256(b"".join(sorted(hashes)) + settings).hexdigest()


def losses(
    config: Config, model: ModelSpec, engine: Engine, sets: Mapping[str, Dataset]
) -> dict[str, float]:
    """Return the loss and its metrics over all sets and for each named one, by their full names.

    A mean over nothing is left out.
    """
    sums = {}
    for name, sample in sets.items():
        feed = feed_for(config, model, sample, engine.layout, engine.world.rank)
        sums[name] = summed_loss(engine, feed, sample.epoch_length)
    parts = {"eval/": sum(sums.values(), LossSums())}
    parts |= {f"eval/{name}/": each for name, each in sums.items() if name}
    return {at + name: mean for at, each in parts.items() for name, mean in each.means().items()}


def coverage(sampled: Mapping[str, Dataset], sets: Mapping[str, Dataset]) -> dict[str, int]:
    """Return how many sequences are read and how many there are, by their metrics' names."""
    counts = {}
    for metric, data in (("sequences", sampled), ("total_sequences", sets)):
        lengths = {name: each.epoch_length for name, each in data.items()}
        counts[f"eval/{metric}"] = sum(lengths.values())
        counts |= {f"eval/{name}/{metric}": count for name, count in lengths.items() if name}
    return counts


def summed_loss(engine: Engine, feed: Feed, sequences: int) -> LossSums:
    """Sum over the feed's first so many sequences."""
    size = engine.layout.global_batch_size
    sums = LossSums()
    for first in range(0, sequences, size):
        share = feed.evaluation(engine.layout, first, min(size, sequences - first))
        sums += engine.eval_batch(share.batches(engine.world.device, None))
    return sums
