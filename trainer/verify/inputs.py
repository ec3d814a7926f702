"""A step's data as the plain process reads it: rows as they are, and each document alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.documents import Document, Example
from trainer.data.sequences import IGNORED, Dataset, Sequences
from trainer.nn.batch import Batch, Origin, microbatches
from trainer.nn.unit import RankContext
from trainer.planning.plan import Layout
from trainer.verify.losses import PlainLoss


class PlainInput(NamedTuple):
    """One document, or a microbatch of rows."""

    batch: Batch
    columns: Mapping[str, Tensor]
    token_columns: Mapping[str, Tensor]


class PlainStep(NamedTuple):
    """Both sides name a token by its sequence's index times `stride`, plus its offset there."""

    groups: list[list[PlainInput]]  # what the loss is given at once
    divisor: int
    stride: int

    @property
    def inputs(self) -> list[PlainInput]:
        return [each for group in self.groups for each in group]


def plain_step(
    data: Dataset, layout: Layout, loss: PlainLoss, number: int, seed: int, device: torch.device
) -> PlainStep:
    """Read the step that follows `number` earlier ones."""
    size = layout.global_batch_size
    dropout_seed = seed, number + 1
    if layout.batching is None:
        rows = data.read(number * size, size)
        batches = microbatches(rows, layout.micro_batch_size, device, dropout_seed)
        tokens = int((rows.labels != IGNORED).sum())
        return PlainStep([[PlainInput(b, {}, {})] for b in batches], tokens, rows.tokens.shape[1])
    groups = []
    tokens = 0
    stride = 0
    for sequence, examples in enumerate(data.read_examples(number * size, size)):
        offset = 0
        for example in examples:
            inputs = []
            for document, columns, token_columns in _with_columns(example):
                tokens += int(document.trained.sum())
                if loss.skips(columns):
                    continue
                (batch,) = microbatches(_as_row(document), 1, device, dropout_seed, sequence)
                batch = replace(batch, origins=[Origin(sequence, offset, batch.tokens.numel())])
                inputs.append(PlainInput(batch, columns, token_columns))
                offset += len(document.tokens)
            groups += [[each] for each in inputs] if loss.mean_over == "tokens" else [inputs]
        stride = max(stride, offset)
    groups = [group for group in groups if group]
    return PlainStep(groups, tokens if loss.mean_over == "tokens" else len(groups), stride)


def _with_columns(
    example: Example,
) -> Iterator[tuple[Document, dict[str, Tensor], dict[str, Tensor]]]:
    first = 0
    for number, document in zip(sorted(example.numbers), example.documents(), strict=True):
        rows = slice(first, first + int(document.trained.sum()))
        columns = {name: torch.tensor(each[number]) for name, each in example.columns.items()}
        own_rows = {name: torch.tensor(each[rows]) for name, each in example.token_columns.items()}
        yield document, columns, own_rows
        first = rows.stop


def _as_row(document: Document) -> Sequences:
    tokens = document.tokens.astype(np.int64)[None]
    labels = np.where(document.trained, tokens, IGNORED)
    return Sequences(tokens[:, :-1], labels[:, 1:], np.arange(tokens.size - 1)[None])


def named_choices(
    context: RankContext, batch: Batch, choices: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Return the names of this rank's tokens, and a router's choices for each name.

    A shared token has a name in each of its documents.
    """
    shape = (batch.whole or batch).tokens.shape
    own = context.tp.own_tokens(batch.own(torch.arange(shape.numel()).view(shape)))
    rows = torch.full((shape.numel(),), -1).index_copy(0, own, torch.arange(len(own)))
    names = [own[:0]]
    tokens = [own[:0]]
    for sequence, offset, path in _paths(batch, shape):
        names.append(sequence * stride + offset + torch.arange(len(path)))
        tokens.append(path)
    found = rows[torch.cat(tokens)]
    return torch.cat(names)[found >= 0], choices.cpu()[found[found >= 0]]


def _paths(batch: Batch, shape: torch.Size) -> Iterator[tuple[int, int, Tensor]]:
    """Yield the sequence, the offset and the microbatch's tokens of each row or document."""
    if batch.tree is None:
        for n, row in enumerate(torch.arange(shape.numel()).view(shape)):
            yield batch.global_index(n), 0, row
        return
    origins = batch.tree.origins
    for n, path in enumerate(batch.tree.paths):
        if path:
            tokens = torch.cat([torch.arange(*run) for run in path])
            yield (
                int(origins.sequences[n]),
                int(origins.offsets[n] + batch.tree.borrowed[n]),
                tokens,
            )
