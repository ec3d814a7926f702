"""Finds the rows of a token table that pretraining has left untrained."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint import base as frozen
from trainer.checkpoint.kept_base import located_base
from trainer.checkpoint.manifest import Checkpoint, open_checkpoint
from trainer.checkpoint.tensors import read_shard
from trainer.config.schema import Config
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

_ROWS_AT_ONCE = 4096
# As a share of the median row's norm. The nearest row to a chat token's is within 0.022 in
# SmolLM2-135M and beyond 0.12 in its Instruct model. For ordinary tokens it is beyond 0.3.
_UNTRAINED_DISTANCE = 0.05


def untrained_rows(
    config: Config, model: ModelSpec, start: Checkpoint | None, table: ParamSpec, tokens: list[int]
) -> list[int]:
    """Return the tokens whose rows are nearly zero, nearly the mean, or nearly another row.

    Pretraining gives all tokens that never occur the same updates, so their rows converge, and
    `resize_token_embeddings` starts new rows at the mean. `start` is the run's first checkpoint.
    """
    if not (read := _reader(config, model, start, table)):
        return []
    rows = table.shape[0]
    own = torch.cat([read(Shard(0, token, token + 1)) for token in tokens]).float()
    nearest = own.norm(dim=1)
    total = torch.zeros(table.shape[1])
    norms = []
    for first in range(0, rows, _ROWS_AT_ONCE):
        block = read(Shard(0, first, min(first + _ROWS_AT_ONCE, rows))).float()
        is_itself = torch.tensor(tokens)[:, None] == first + torch.arange(len(block))
        distances = torch.cdist(own, block).masked_fill(is_itself, torch.inf)
        nearest = nearest.minimum(distances.amin(1))
        total += block.sum(0)
        norms.append(block.norm(dim=1))
    nearest = nearest.minimum((own - total / rows).norm(dim=1))
    limit = _UNTRAINED_DISTANCE * torch.cat(norms).median()
    return [token for token, distance in zip(tokens, nearest, strict=True) if distance <= limit]


def _reader(
    config: Config, model: ModelSpec, start: Checkpoint | None, table: ParamSpec
) -> Callable[[Shard], Tensor] | None:
    """Return what reads the rows that the run starts from, or None if they are random."""
    if start and start.holds(table):
        return partial(read_shard, start, table)
    if start and start.manifest.base:
        base = frozen.inherited_base(start.manifest, config, model)
        base = replace(base, checkpoints=located_base(start).checkpoints)
        return partial(frozen.base_weights(base, model, open_checkpoint), table)
    if config.model.pretrained:
        return partial(backend_of(model).pretrained(config.model), table)
    return None
