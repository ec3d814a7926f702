"""What a user should know about an imported model before training it on their data."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint import folder
from trainer.checkpoint.base import imported_weights
from trainer.checkpoint.tensors import read_shard
from trainer.config.schema import Config
from trainer.data.sequences import Dataset
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError
from trainer.hub.config import dropout_notice, length_notice
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

_SAMPLED_SEQUENCES = 64
_ROWS_AT_ONCE = 4096
_NAMED_TOKENS = 6
# As a share of the median row's norm. The nearest row to a chat token's is within 0.022 in
# SmolLM2-135M and beyond 0.12 in its Instruct model. For ordinary tokens it is beyond 0.3.
_UNTRAINED_DISTANCE = 0.05


def model_notices(config: Config, model: ModelSpec, data: Dataset) -> list[str]:
    notices: list[str | None] = list(model.notices)
    if model.kind == "hf" and model.architecture:
        notices += [
            f"model.backend=native: the model is Stagewise's own {model.architecture.family}.",
            dropout_notice(config.model),
            length_notice(config.model, config.data.seq_len),
        ]
    if model.library:
        from trainer.library.weights import LibraryWeights

        notices += LibraryWeights(config.model, model).notices()
    if model.kind == "hf" and config.lora.rank:
        notices.append(untrained_tokens_notice(config, model, data))
    return [notice for notice in notices if notice]


def untrained_tokens_notice(config: Config, model: ModelSpec, data: Dataset) -> str | None:
    """Warn if the data uses added tokens whose frozen rows in the base were never trained."""
    try:
        added = load_tokenizer(config).added_tokens
    except InputError:  # token files need no tokenizer
        return None
    sample = data.read(0, min(_SAMPLED_SEQUENCES, data.epoch_length))
    # A token after the last target of its sequence, such as padding, affects no loss.
    matters = np.logical_or.accumulate(sample.labels[:, ::-1] >= 0, axis=1)[:, ::-1]
    embedding, head = model.tables
    uses = {
        "embedding": (embedding, sample.tokens[matters]),
        "head": (head, sample.labels),
    }
    untrained: set[int] = set()
    tables = []
    for name, (table, used) in uses.items():
        tokens = sorted(added.keys() & np.unique(used).tolist())
        if table.trainable or not tokens:
            continue
        if found := _untrained_rows(_reader(config, model, table), table.shape[0], tokens):
            untrained.update(found)
            tables.append(name)
    if not untrained:
        return None
    names = [added[token] for token in sorted(untrained)]
    shown = ", ".join(names[:_NAMED_TOKENS])
    if len(names) > _NAMED_TOKENS:
        shown += f" and {len(names) - _NAMED_TOKENS} more tokens"
    wanted = ",".join(name for name in uses if name in (*tables, *config.lora.also_train))
    return (
        f"Warning: the data uses {shown}, which model.pretrained={config.model.pretrained} seems "
        "never to have been trained on. LoRA leaves the token tables frozen, so the model cannot "
        "tell such a token from other unused ones, and may never learn to stop. Add "
        f"lora.also_train=[{wanted}], or start from a chat model."
    )


def _reader(config: Config, model: ModelSpec, table: ParamSpec) -> Callable[[Shard], Tensor]:
    """Return a function that reads rows of the table that the run starts from."""
    if path := config.checkpoint.init_from:
        try:
            stored, _ = folder.first_sound(folder.candidates(path, path))
            if stored.holds(table):
                return partial(read_shard, stored, table)
        except InputError:  # a resumed run may no longer need that checkpoint
            pass
    return partial(imported_weights(config.model, model), table)


def _untrained_rows(read: Callable[[Shard], Tensor], rows: int, tokens: list[int]) -> list[int]:
    """Return the tokens whose rows are nearly zero, or nearly equal to another row.

    Pretraining gives all tokens that never occur the same updates, so their rows converge.
    """

    def blocks() -> Iterator[tuple[int, Tensor]]:
        for start in range(0, rows, _ROWS_AT_ONCE):
            yield start, read(Shard(0, start, min(start + _ROWS_AT_ONCE, rows))).float()

    own = torch.cat([read(Shard(0, token, token + 1)) for token in tokens]).float()
    nearest, norms = own.norm(dim=1), []
    for start, block in blocks():
        distances = torch.cdist(own, block)
        is_itself = torch.tensor(tokens)[:, None] == start + torch.arange(len(block))
        nearest = nearest.minimum(distances.masked_fill(is_itself, torch.inf).amin(1))
        norms.append(block.norm(dim=1))
    limit = _UNTRAINED_DISTANCE * torch.cat(norms).median()
    return [token for token, distance in zip(tokens, nearest, strict=True) if distance <= limit]
