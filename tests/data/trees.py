"""Seeded random examples whose documents share prefixes in every way that they can."""

import numpy as np

from trainer.data.documents import Document, Example


def random_documents(rng, vocab, trunk, count, longest):
    """Among them are equal documents, one inside another, shared answers and single targets."""
    documents = []
    for _ in range(count):
        earlier = documents[rng.integers(len(documents))].tokens if documents else trunk
        form = rng.integers(5) if documents else 4
        kept = len(earlier) if form < 2 else rng.integers(len(earlier) // 2, len(earlier) + 1)
        added = 0 if form in (0, 2) else rng.integers(1, 13)
        tokens = np.append(earlier[:kept], rng.integers(1, vocab, added))[:longest]
        if len(tokens) < 2 or rng.integers(12) == 0:
            tokens = rng.integers(1, vocab, 2)
        trained = rng.random(len(tokens)) < rng.choice([0, 0.5, 1])
        trained[-1] = True
        documents.append(Document(tokens, trained))
    return documents


def random_sequences(seed, sequences, vocab=64, longest=48):
    """Return a list of examples for each sequence. Most start with one of two prompts."""
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(1, vocab, 14), rng.integers(1, vocab, 24)]

    def example():
        prompt = prompts[rng.integers(2)]
        return Example.of(random_documents(rng, vocab, prompt, rng.integers(1, 5), longest))

    return [[example() for _ in range(rng.integers(1, 3))] for _ in range(sequences)]
