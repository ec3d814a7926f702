"""Columns reach the targets that they belong to, and whole examples stay together."""

import numpy as np
import pytest

from tests.data.trees import random_sequences
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out


def with_names(example, serial):
    """Name each document, and give each trained token its own id and its index as columns."""
    labels = [tokens[1:][trained[1:]] for tokens, trained in example.documents()]
    rows = np.concatenate([np.column_stack([own, np.arange(len(own))]) for own in labels])
    names = serial * 100 + np.arange(len(example.trained_counts))
    return example.with_columns({"name": names}, {"label": rows})


def named_sequences(seed):
    serials = iter(range(1000))
    return [
        [with_names(example, next(serials)) for example in some if len(example.lengths)]
        for some in random_sequences(seed, 6)
    ]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("whole", [False, True])
def test_each_target_finds_its_columns_once(seed, whole):
    sequences = named_sequences(seed)
    limit = [None, 40][seed % 2]
    batching = Batching(3, limit, share_prefixes=seed % 3 > 0, min_shared=1, whole_examples=whole)
    step = lay_out(sequences, batching, 2)
    found = []
    homes = {}
    for tree in (*step.microbatches(0), *step.microbatches(1)):
        targets = tree.targets
        if not len(targets.nodes):
            continue
        labels, indices = targets.columns["label"].T
        assert (labels == tree.next_tokens[targets.nodes]).all()
        assert (indices == targets.indices).all()
        assert (targets.columns["name"] == targets.examples * 100 + targets.numbers).all()
        found += zip(targets.columns["name"].tolist(), indices.tolist(), strict=True)
        for example in targets.examples.tolist():
            homes.setdefault(example, set()).add(id(targets))
    examples = [example for some in sequences for example in some]
    assert len(set(found)) == len(found) == sum(each.trained_counts.sum() for each in examples)
    assert not whole or all(len(home) == 1 for home in homes.values())
