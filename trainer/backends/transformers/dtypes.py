"""The tensors of the library's model that stay in fp32 where the others are in bf16."""

from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation

# Experts are ranked by differences that are far smaller than these biases. The library forgets
# to list them for a few models, such as MiniMax-M2.
_ROUTING_BIASES = ["e_score_correction_bias", "expert_bias"]


def listed_for_fp32(model: Any) -> set[str]:
    """The stored tensors that `from_pretrained` raises to fp32, and all routing biases.

    Others are in fp32 because their modules create them so.
    """
    listed = build_glob_alternation([*model._get_dtype_plan(torch.bfloat16), *_ROUTING_BIASES])[0]
    # A tied weight has the type of its first path, from which the others are filled.
    tensors = (*model.named_parameters(), *model.named_buffers())
    stored = model.state_dict(keep_vars=True)
    return {
        name
        for name, tensor in tensors
        if name in stored and tensor.is_floating_point() and listed.search(name)
    }


def raise_to_fp32(model: Any) -> None:
    """Give a model that was built from its config the types that it has when it is loaded."""
    for name in listed_for_fp32(model):
        tensor = model.get_parameter_or_buffer(name)
        tensor.data = tensor.data.float()
