"""A step's documents as the peers get them: whole, and packed evenly with no padding."""

import torch

from trainer.data.documents import Document, Example
from trainer.data.sequences import Dataset
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out
from trainer.nn.batch import Batch, tree_batch


def step_documents(data: Dataset, step: int, global_batch_size: int) -> list[Document]:
    sequences = data.read_examples((step - 1) * global_batch_size, global_batch_size)
    return [each for examples in sequences for example in examples for each in example.documents()]


def packed(documents: list[Document], count: int) -> list[list[Document]]:
    """Each document, from the longest down, goes to the shortest microbatch."""
    bins: list[list[Document]] = [[] for _ in range(count)]
    for document in sorted(documents, key=lambda each: -len(each.tokens)):
        min(bins, key=lambda members: sum(len(each.tokens) for each in members)).append(document)
    return bins


def unshared_batch(documents: list[Document], device: torch.device) -> Batch:
    examples = [Example.of([document]) for document in documents]
    (tree,) = lay_out([examples], Batching(1, share_prefixes=False), 1).microbatches(0)
    return tree_batch(tree, device)
