"""Finds whether a model in bf16 passes its hidden state from layer to layer in fp32."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.backends.transformers.probe import one_document
from trainer.backends.transformers.skeleton import Json, layers_of, skeleton
from trainer.backends.transformers.units import seed_document
from trainer.verify.transformers_oracle import WholeModel


@torch.no_grad()
def first_fp32_layer(settings: Json, weights: Mapping[str, Tensor], tokens: Tensor) -> int | None:
    """The first layer whose input is in fp32, or None unless all layers give theirs in fp32.

    That is 0 if the embedding is in fp32, and 1 if only the residual sums are, as in Mamba.
    `settings` and `weights` are those of a shrunken copy, and `tokens` is one short document.
    """
    model = skeleton(settings, "eager", torch.bfloat16)
    stored = model.state_dict()
    rounded = {name: weight.to(stored[name].dtype) for name, weight in weights.items()}
    hidden_name = next(iter(inspect.signature(layers_of(model)[0].forward).parameters))
    inputs: list[torch.dtype] = []
    outputs: set[torch.dtype] = set()

    def note(layer: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs.append((args[0] if args else kwargs[hidden_name]).dtype)
        outputs.add((result if isinstance(result, Tensor) else result[0]).dtype)

    for layer in layers_of(model):
        layer.register_forward_hook(note, with_kwargs=True)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_experts_implementation", None):
            module.config._experts_implementation = "eager"  # the grouped kernel needs round sizes
    whole = WholeModel(model, layers_of(model), seed_document)
    whole.recomputes = False
    try:
        whole.logprobs(rounded, one_document(tokens))
    except RuntimeError:  # an operation lacks bf16 on a CPU, which must not stop a run in fp32
        return None
    if outputs != {torch.float32}:
        return None
    return 0 if inputs[0] == torch.float32 else 1
