"""Microbatches that borrow their past still hold every document, and keep the plan's bounds."""

from collections import Counter
from dataclasses import replace

import numpy as np

from tests.data.trees import random_sequences
from trainer.data.documents import Document, Example
from trainer.data.sequences import IGNORED, Sequences
from trainer.data.tree.batching import Batching
from trainer.data.tree.rows import row_slices
from trainer.data.tree.step import lay_out
from trainer.schedule.trunks import backward_order, slice_parents


def _random_layout(seed):
    rng = np.random.default_rng(seed)
    sequences = random_sequences(seed, rng.integers(1, 7), vocab=rng.choice([3, 1000]))
    multiple = int(rng.integers(1, 4))
    batching = Batching(
        microbatches=multiple * int(rng.integers(1, 4)),
        max_tokens=[None, 8, 16, 70][rng.integers(4)],
        count_multiple=multiple,
        length_multiple=int(rng.choice([1, 4])),
        share_prefixes=bool(rng.integers(4)),
        min_shared=int(rng.choice([1, 4])),
        pair_cost=0.01,
        target_cost=0.5,
        whole_examples=not rng.integers(3),
        open_trunks=int(rng.integers(1, 7)),
        slices=bool(rng.integers(3)),
        lockstep=bool(rng.integers(2)),
    )
    replicas = int(rng.integers(1, 4))
    return sequences, batching, replicas, lay_out(sequences, batching, replicas)


def _nodes(runs):
    return [node for run in runs for node in range(*run)]


def _whole_path(tree, document):
    """Each of its nodes as a microbatch and an index there."""
    past = [(a.tree, node) for a in tree.ancestors for node in _nodes(a.tree.lent)[: a.nodes]]
    assert len(past) == tree.past
    return past[: tree.borrowed[document]] + [(tree, n) for n in _nodes(tree.paths[document])]


def test_every_document_is_held_once_and_every_target_is_trained_once():
    for seed in range(80):
        sequences, _, replicas, layout = _random_layout(seed)
        texts = Counter()
        targets = Counter()
        for sequence, examples in enumerate(sequences):
            offset = 0
            for tokens, trained in (each for some in examples for each in some.documents()):
                texts[sequence, offset, tuple(tokens[:-1]), tuple(tokens[1:])] += 1
                targets.update((sequence, offset, n) for n in np.flatnonzero(trained[1:]))
                offset += len(tokens)
        for tree in (each for n in range(replicas) for each in layout.microbatches(n)):
            names = list(zip(tree.origins.sequences, tree.origins.offsets, strict=True))
            for document in range(tree.ended):
                path = _whole_path(tree, document)
                assert [owner.positions[n] for owner, n in path] == list(range(len(path)))
                tokens = tuple(owner.tokens[n] for owner, n in path)
                following = tuple(owner.next_tokens[n] for owner, n in path)
                texts[*names[document], tokens, following] -= 1
            for document, run in tree.trained_runs:
                targets.subtract((*names[document], n) for n in tree.positions[slice(*run)])
        assert not any(texts.values()) and not any(targets.values()), seed


def test_the_trunks_are_open_and_the_sizes_are_the_stated_ones():
    for seed in range(80):
        _, batching, replicas, layout = _random_layout(seed)
        assert layout.count % batching.count_multiple == 0
        assert layout.count >= batching.microbatches
        assert batching.max_tokens or layout.count == batching.microbatches, seed
        assert not batching.lockstep or (layout.parents == layout.parents[0]).all()
        for replica in range(replicas):
            trees = layout.microbatches(replica)
            order = backward_order([tree.parent for tree in trees], batching.open_trunks)
            for n, tree in enumerate(trees):
                assert all(order.index(n) < order.index(a.tree.number) for a in tree.ancestors)
                assert all(n <= a.tree.last_reader for a in tree.ancestors)
                assert len(tree) == layout.tokens[replica, n] > 0
                assert len(tree) % batching.length_multiple == 0
                assert tree.past == layout.borrowed_tokens[replica, n], seed
                seen = np.minimum(tree.positions[: tree.edges[-1]] + 1, 5).sum()
                assert seen == layout.pairs(5)[replica, n]


def test_a_step_keeps_the_bounds_on_which_the_planned_memory_rests():
    for seed in range(200):
        sequences, batching, replicas, layout = _random_layout(seed)
        if not batching.slices:
            apart = lay_out(sequences, replace(batching, open_trunks=0), replicas)
            assert layout.count <= apart.count, seed
        if batching.max_tokens and not batching.whole_examples:
            parts = batching.open_trunks + 1 if batching.slices else 1
            most = max(batching.max_tokens, layout.tree.nodes.max() / parts)
            assert layout.tokens.max() < most + batching.length_multiple, seed
            assert layout.tokens.max() <= batching.max_tokens or most > batching.max_tokens


def test_an_example_that_must_stay_whole_has_its_targets_in_one_microbatch():
    for seed in range(80):
        _, batching, replicas, layout = _random_layout(seed)
        trees = [each for n in range(replicas) for each in layout.microbatches(n)]
        homes = Counter(n for tree in trees for n in set(tree.targets.examples))
        assert not batching.whole_examples or set(homes.values()) == {1}, seed


def test_a_prompt_that_is_longer_than_a_microbatch_is_computed_once():
    answers = [np.append(np.arange(100), np.full(21, 200 + n)) for n in range(24)]
    sequences = [[Example.of([Document(tokens, tokens >= 200)])] for tokens in answers]
    layout = lay_out(sequences, Batching(1, max_tokens=64, open_trunks=3, slices=True), 1)
    assert layout.tokens.max() <= 64
    assert layout.tokens.sum() <= 1.02 * layout.tree.distinct_tokens


def test_the_slices_of_a_row_hold_its_tokens_and_borrow_only_their_document():
    positions = np.array([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 0, 1], [0, 1, 2, 3, 4, 5, *range(6)]])
    tokens = np.array([range(1, 13), [*range(1, 7), *[0] * 6]])
    labels = np.where(tokens % 3 > 0, tokens + 1, IGNORED)
    trees = row_slices(Sequences(tokens, labels, positions), (5, 4, 3), [7, 2])
    assert [tree.parent for tree in trees] == list(slice_parents(6, 3))
    assert np.concatenate([tree.tokens for tree in trees]).tolist() == tokens.ravel().tolist()
    assert np.concatenate([tree.labels for tree in trees]).tolist() == labels.ravel().tolist()
    assert [owner.tokens[n] for owner, n in _whole_path(trees[2], 0)] == list(range(4, 11))
    assert [tree.past for tree in trees] == [0, 2, 6, 0, 5, 0]
