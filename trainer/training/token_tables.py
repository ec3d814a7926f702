"""Decides which token tables LoRA must train, because the data uses tokens new to the base."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from trainer import console
from trainer.checkpoint.compatibility import stored_lora
from trainer.checkpoint.folder import first_sound
from trainer.checkpoint.manifest import Checkpoint
from trainer.checkpoint.resume import find_origin
from trainer.config.keys import show
from trainer.config.schema import Config, LoraConfig
from trainer.data.prepare import open_data
from trainer.data.sequences import Dataset
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec

_TABLES = ("embedding", "head")
_SAMPLED_TOKENS = 2**21
_FEWEST_SEQUENCES = 64
_NAMED_TOKENS = 6


def settled_lora(config: Config, model: ModelSpec) -> LoraConfig:
    """Return `config.lora`, with the tables that the data needs if `also_train` is left open.

    It reads the data and the weights. A resumed run has decided already.
    """
    lora = config.lora
    if not lora.rank:
        return lora
    origin = find_origin(config)
    if origin and not (origin.weights_only or config.checkpoint.new_data):
        return lora
    start = first_sound(origin.folders)[0] if origin else None
    has_base = start or config.model.pretrained
    if not (has_base and (untrained := _untrained_tokens(config, model, start))):
        return lora
    tables = [name for name in _TABLES if name in (*untrained, *(lora.also_train or ()))]
    tokens = list(dict.fromkeys(token for each in untrained.values() for token in each))
    finding = (
        f"The data uses {_listed(tokens)}, which the base model has never been trained on. "
        "Adapters alone cannot tell such a token from other unused ones, and may never stop."
    )
    has_adapters = start and stored_lora(start.manifest).rank
    if start and has_adapters:
        remedy = (
            f"The adapters of {start.folder} cannot gain a token table. Run `stagewise export "
            "--merge` on that checkpoint, and start a new run with the result as model.pretrained."
        )
    else:
        remedy = f"Use lora.also_train={show(tables)}, or leave that key out."
    if lora.also_train is not None:
        console.tell(f"Warning: lora.also_train={show(lora.also_train)}. {finding} {remedy}")
        return lora
    if has_adapters:
        raise InputError(f"{finding} {remedy} To go on regardless, add lora.also_train=[].")
    console.tell(
        f"{finding} So this run has lora.also_train={show(tables)}, and needs memory for their "
        "gradients and optimizer state. A chat model as the base needs neither."
    )
    return replace(lora, also_train=tables)


def _listed(tokens: list[str]) -> str:
    more = len(tokens) - _NAMED_TOKENS
    return ", ".join(tokens[:_NAMED_TOKENS]) + (f" and {more} more tokens" if more > 0 else "")


def _untrained_tokens(
    config: Config, model: ModelSpec, start: Checkpoint | None
) -> dict[str, list[str]]:
    """For each frozen table, the added tokens that the data uses and that it has not learnt."""
    try:
        added = load_tokenizer(config).added_tokens
    except InputError:  # token files need no tokenizer
        return {}
    count = max(_FEWEST_SEQUENCES, _SAMPLED_TOKENS // config.data.seq_len)
    data = open_data(config, model.vocab)[0].sample(count)
    inputs, labels = _used_tokens(data)
    used: dict[ParamSpec, set[int]] = defaultdict(set)  # tied tables are read once
    for table, ids in zip(model.tables, (inputs, labels), strict=False):
        if not table.trainable and (tokens := added.keys() & ids):
            used[table] |= tokens
    if not used:
        return {}
    from trainer.training.untrained_rows import untrained_rows

    found = {
        table: untrained_rows(config, model, start, table, sorted(tokens))
        for table, tokens in used.items()
    }
    return {
        name: [added[token] for token in found[table]]
        for name, table in zip(_TABLES, model.tables, strict=False)
        if found.get(table)
    }


def _used_tokens(data: Dataset) -> tuple[set[int], set[int]]:
    """Return the inputs that affect a loss, and the targets. What follows a document's last target
    affects nothing."""
    inputs: set[int] = set()
    targets: set[int] = set()
    for number in range(data.epoch_length):
        for example in data.read_examples(number, 1)[0]:
            for tokens, trained in example.documents():
                inputs.update(tokens[: np.flatnonzero(trained)[-1]].tolist())
                targets.update(tokens[trained].tolist())
    return inputs, targets
