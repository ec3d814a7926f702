from collections import Counter

import numpy as np
import pytest

from tests.data.trees import random_documents, random_sequences
from trainer.data.documents import Document, Example
from trainer.data.sequences import IGNORED
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out


def _key(tokens, trained):
    return tuple(tokens.tolist()), tuple(np.flatnonzero(trained[1:]).tolist())


def _documents(sequences):
    return [each for some in sequences for example in some for each in example.documents()]


def _nodes(runs):
    return np.concatenate([np.arange(*run) for run in runs])


def _random_layout(seed):
    rng = np.random.default_rng(seed)
    sequences = random_sequences(seed, rng.integers(1, 7), vocab=rng.choice([3, 1000]))
    multiple = int(rng.integers(1, 4))
    batching = Batching(
        microbatches=multiple * int(rng.integers(1, 3)),
        max_tokens=[None, 20, 70][rng.integers(3)],
        count_multiple=multiple,
        length_multiple=int(rng.choice([1, 8])),
        share_prefixes=bool(rng.integers(4)),
        min_shared=int(rng.choice([1, 8])),
        pair_cost=0.01,
        target_cost=0.5,
    )
    replicas = int(rng.integers(1, 4))
    return sequences, batching, replicas, lay_out(sequences, batching, replicas)


def test_an_example_gives_its_documents_back_and_stores_each_prefix_once():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        documents = random_documents(rng, rng.choice([3, 1000]), np.arange(1, 9), 6, 40)
        example = Example.of(documents)
        assert [_key(*each) for each in example.documents()] == [_key(*d) for d in documents]
        prefixes = {tuple(d.tokens[: n + 1]) for d in documents for n in range(len(d.tokens))}
        assert example.size == len(prefixes)


def test_the_microbatches_hold_every_document_once_with_its_targets_and_its_origin():
    for seed in range(150):
        sequences, _, replicas, layout = _random_layout(seed)
        expected = Counter()
        for n, examples in enumerate(sequences):
            documents = _documents([examples])
            starts = np.cumsum([0, *(len(each.tokens) for each in documents)])
            for start, each in zip(starts, documents, strict=False):
                expected[n, start, _key(*each)] += 1
        found = Counter()
        for tree in (each for n in range(replicas) for each in layout.microbatches(n)):
            weights = np.zeros(len(tree), int)
            members = np.zeros((tree.documents, len(tree)), bool)
            for n, path in enumerate(map(_nodes, tree.paths)):
                assert tree.positions[path].tolist() == list(range(tree.lengths[n]))
                assert (tree.tokens[path][1:] == tree.next_tokens[path][:-1]).all()
                trained = _nodes([run for owner, run in tree.trained_runs if owner == n])
                tokens = (*tree.tokens[path].tolist(), tree.next_tokens[path[-1]])
                key = tokens, tuple(tree.positions[trained].tolist())
                found[*(column[n] for column in tree.origins[:2]), key] += 1
                weights[trained] += 1
                members[n, path] = True
            assert (tree.weights == weights).all()
            assert ((tree.labels != IGNORED) == (weights > 0)).all()
            first, end = tree.document_ranges
            numbers = np.arange(tree.documents)[:, None]
            assert (members == ((first <= numbers) & (numbers < end))).all()
        assert found == expected


def test_the_microbatches_keep_the_plans_bounds_and_have_the_stated_sizes():
    for seed in range(150):
        _, batching, replicas, layout = _random_layout(seed)
        assert layout.count % batching.count_multiple == 0
        assert layout.count >= batching.microbatches
        assert batching.max_tokens or layout.count == batching.microbatches
        for replica, n in np.ndindex(replicas, layout.count):
            tree = layout.microbatches(replica)[n]
            assert len(tree) == layout.tokens[replica, n] > 0
            assert len(tree) % batching.length_multiple == 0
            assert len(tree) <= (batching.max_tokens or np.inf) or tree.documents == 1
            assert tree.weights.sum() == layout.trained_tokens[replica, n]
            assert tree.lengths.sum() == layout.document_tokens[replica, n]
            seen = np.minimum(tree.positions[: tree.edges[-1]] + 1, 5).sum()
            assert seen == layout.pairs(5)[replica, n]


@pytest.mark.parametrize("vocab", [3, 1000])
def test_one_microbatch_computes_each_distinct_node_once(vocab):
    for seed in range(100):
        sequences = random_sequences(seed, 5, vocab)
        sequences.append(sequences[0])
        documents = _documents(sequences)
        nodes = {tuple(d.tokens[: n + 2]) for d in documents for n in range(len(d.tokens) - 1)}
        layout = lay_out(sequences, Batching(1, min_shared=1), 1)
        assert layout.tokens.sum() == layout.tree.distinct_tokens == len(nodes)


def test_microbatches_are_even_and_their_number_follows_the_tokens():
    prompt = np.arange(100)
    answers = [np.append(prompt, np.full(21, 200 + n)) for n in range(24)]
    sequences = [[Example.of([Document(tokens, tokens >= 200)])] for tokens in answers]
    fixed = lay_out(sequences, Batching(2), 2)
    assert fixed.tokens.tolist() == [[99 + 6 * 21] * 2] * 2
    bounded = lay_out(sequences, Batching(1, max_tokens=200), 2)
    assert bounded.tokens.tolist() == [[99 + 4 * 21] * 3] * 2


def test_a_step_with_nothing_to_train_has_masked_microbatches():
    untrained = Example.of([Document(np.arange(5), np.zeros(5, bool))])
    layout = lay_out([[untrained], []], Batching(2, max_tokens=64, length_multiple=4), 2)
    assert [tree.labels.tolist() for tree in layout.microbatches(1)] == [[IGNORED] * 4] * 2
