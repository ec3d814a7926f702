"""A file of tokenized records whose steps are trees."""

import json

import numpy as np

from tests.data.trees import random_sequences


def write_records(folder, seed=0):
    """Each document is a record, so that neighbouring records form the trees."""
    path = folder / "trees.jsonl"
    examples = (example for some in random_sequences(seed, 12) for example in some)
    with path.open("w") as file:
        for tokens, trained in (each for example in examples for each in example.documents()):
            labels = np.where(trained, tokens, -100)
            print(json.dumps({"input_ids": tokens.tolist(), "labels": labels.tolist()}), file=file)
    return path
