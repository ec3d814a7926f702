"""Makes a document's result independent of the calls before it, and of the padding after it."""

from typing import Any

from torch import Tensor, nn

from trainer.data.sequences import IGNORED
from trainer.nn.batch import Batch

_ORIGINAL = "original_inv_freq"


def switch_off_state(config: Any) -> None:
    """Change the settings by which a model would rework itself as it runs."""
    # RWKV would divide its weights in place to evaluate, which serves only fp16's narrow range.
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0
    # BigBird drops its sparse attention, which is not causal, for good at the first short input.
    if getattr(config, "attention_type", None) == "block_sparse":
        config.attention_type = "original_full"


def keep_calls_apart(model: Any) -> None:
    """Reset the state that is known. The self-check refuses a model that has any other."""
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_forget_lengths)


def _forget_lengths(rope: nn.Module, args: Any) -> None:
    """Dynamic RoPE keeps the frequencies of the longest input so far, for each kind of layer."""
    for name in [name for name in rope._buffers if name.endswith(_ORIGINAL)]:
        kind = name.removesuffix(_ORIGINAL)
        rope._buffers[f"{kind}inv_freq"] = rope._buffers[name]
        vars(rope)[f"{kind}max_seq_len_cached"] = rope.original_max_seq_len


def follows_length(model: Any) -> bool:
    """Whether the model's RoPE depends on the largest position of a call."""
    kinds = str([getattr(module, "rope_type", None) for module in model.modules()])
    return "dynamic" in kinds or "longrope" in kinds


def unpadded_positions(batch: Batch) -> Tensor:
    """Padding continues a sequence's last document, and with position 0 it does not lengthen it."""
    is_real = batch.unpadded.clone()
    is_real[:, 1:] |= batch.labels[:, :-1] != IGNORED  # a document may end with token 0
    return batch.positions * is_real
