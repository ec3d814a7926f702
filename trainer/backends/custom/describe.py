"""Describes a user's model to the planner."""

import re
from typing import Any

import torch
from torch import nn

from trainer.backends.custom.building import global_names, meta_units
from trainer.backends.custom.decay import with_decay
from trainer.backends.custom.tracing import trace
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.blocks.block import UnitKind
from trainer.models.blocks.traced import TracedBlock
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn.batch import Batch


def custom_spec(model: ModelConfig, seq_len: int) -> ModelSpec:
    """Run the model on the meta device, which holds and computes nothing."""
    modules = meta_units(model)
    names = global_names(modules)
    tokens = torch.zeros(1, seq_len, dtype=torch.long, device="meta")
    batch = Batch(tokens, tokens.clone(), tokens.clone())
    x = tokens
    if not any(param.requires_grad for param in names):
        raise InputError(f"model._target_={model._target_} has no parameter to train.")
    units = []
    hidden = 0
    vocabularies = []
    maps: set[str] = set()

    def note_table(table: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0] is tokens:
            vocabularies.append(vars(table)["num_embeddings"])

    for table in modules[0].modules():
        if isinstance(table, nn.Embedding):
            table.register_forward_pre_hook(note_table)
    for index, module in enumerate(modules):
        last = index == len(modules) - 1
        x, flops, kept, map_weights = trace(index, module, x, batch)
        maps.update(names[param] for param in map_weights)
        hidden = hidden or (x.shape[-1] if x.dim() else 1)
        if x.shape != (wanted := () if last else (1, seq_len, hidden)):
            what = "the summed loss, a scalar" if last else "(sequences, seq_len, hidden)"
            raise InputError(
                f"Unit {index} ({type(module).__name__}) of model._target_ returns shape "
                f"{tuple(x.shape)} for one sequence. It must return {what}: {wanted}."
            )
        own = dict(module.named_parameters())
        params = (
            ParamSpec(n, tuple(p.shape), "own", trainable=p.requires_grad) for n, p in own.items()
        )
        kind: UnitKind = "head" if last else "layer" if index else "embedding"
        printed = re.sub(" at 0x[0-9a-f]+", "", repr(module))  # addresses differ in every process
        block = TracedBlock(kind, hidden, tuple(params), printed, flops / seq_len, kept / seq_len)
        units.append(UnitSpec.of(str(index), block, **{n: names[p] for n, p in own.items()}))
    units = [with_decay(unit, maps) for unit in units]
    return ModelSpec("custom", tuple(units), hidden, min(vocabularies, default=None))
