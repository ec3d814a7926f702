"""Makes each call of the library's model independent of the calls before it."""

from typing import Any

from torch import nn

_ORIGINAL = "original_inv_freq"


def keep_calls_apart(model: Any) -> None:
    """Switch off the state that is known. The self-check refuses a model that has any other."""
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_forget_lengths)
    # RWKV would divide its weights in place to evaluate, which serves only fp16's narrow range.
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0


def _forget_lengths(rope: nn.Module, args: Any) -> None:
    """Dynamic RoPE keeps the frequencies of the longest input so far, for each kind of layer."""
    for name in [name for name in rope._buffers if name.endswith(_ORIGINAL)]:
        kind = name.removesuffix(_ORIGINAL)
        rope._buffers[f"{kind}inv_freq"] = rope._buffers[name]
        vars(rope)[f"{kind}max_seq_len_cached"] = rope.original_max_seq_len
