"""Measures the loss on each held-out set, or on a fixed sample of it."""

import hashlib
from collections.abc import Mapping

from trainer.config.schema import Config
from trainer.data.sampling import sample_size
from trainer.data.sequences import Dataset
from trainer.engine.engine import Engine
from trainer.models.units import ModelSpec
from trainer.training.feeds import Feed, feed_for


def samples(sets: Mapping[str, Dataset], config: Config, run_batch_size: int) -> dict[str, Dataset]:
    """Return the sample of each set. `train.eval_batches` counts batches of `run_batch_size`."""
    wanted = sample_size(config.train.eval_batches, run_batch_size)
    return {name: whole.sample(wanted) for name, whole in sets.items()}


def digest(sets: Mapping[str, Dataset]) -> str:
    """Identify the sequences of these sets, whatever the sets are called and where they lie."""
    sequences = (each.read(n, 1) for each in sets.values() for n in range(each.epoch_length))
    hashes = (hashlib.sha256(b"".join(map(bytes, one))).digest() for one in sequences)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def losses(
    config: Config, model: ModelSpec, engine: Engine, sets: Mapping[str, Dataset]
) -> dict[str, float]:
    """Return `eval/loss` over all tokens, and the loss of each named set, by their metrics' names.

    A loss over no tokens is left out.
    """
    sums = {}
    for name, sample in sets.items():
        feed = feed_for(config, model, sample, engine.layout, engine.world.rank)
        sums[name] = summed_loss(engine, feed, sample.epoch_length)
    whole = sum(loss for loss, _ in sums.values()), sum(count for _, count in sums.values())
    named = {f"eval/{name}/loss": each for name, each in sums.items() if name}
    return {key: loss / n for key, (loss, n) in {"eval/loss": whole, **named}.items() if n}


def coverage(sampled: Mapping[str, Dataset], sets: Mapping[str, Dataset]) -> dict[str, int]:
    """Return how many sequences are read and how many there are, by their metrics' names."""
    counts = {}
    for metric, data in (("sequences", sampled), ("total_sequences", sets)):
        lengths = {name: each.epoch_length for name, each in data.items()}
        counts[f"eval/{metric}"] = sum(lengths.values())
        counts |= {f"eval/{name}/{metric}": count for name, count in lengths.items() if name}
    return counts


def summed_loss(engine: Engine, feed: Feed, sequences: int) -> tuple[float, int]:
    """Return the loss summed over the feed's first so many sequences, and its divisor."""
    size = engine.layout.global_batch_size
    loss = 0.0
    divisor = 0
    for first in range(0, sequences, size):
        share = feed.evaluation(engine.layout, first, min(size, sequences - first))
        more_loss, more = engine.eval_batch(share.batches(engine.world.device, None))
        loss = loss + more_loss
        divisor = divisor + more
    return loss, divisor
