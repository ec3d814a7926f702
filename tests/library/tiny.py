"""Tiny random models of any architecture, and `transformers` alone on their separate documents."""

import json
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from trainer.library.shrink import shrunken
from trainer.library.skeleton import cleaned, layers_of, model_class, size_of, skeleton

SEQ_LEN = 20
# The library's defaults for these are no working model.
MENDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
}


def default_settings(kind, **changes):
    config = transformers.CONFIG_MAPPING[kind](**MENDED.get(kind, {}) | changes)
    return cleaned(json.loads(config.to_json_string(use_diff=False))) | {"model_type": kind}


def save_tiny(settings, folder, dtype=torch.float32):
    """Save the first shrunken copy that runs. Norms, biases and gates are random too."""
    failure = ValueError("No shrunken copy is small enough.")
    for small in shrunken(skeleton(settings, "eager"), 2**31, SEQ_LEN):
        small = _with_small_towers(_with_positions(small))
        try:
            outline = skeleton(small, "eager")
            if size_of(outline) > 2e8 or size_of(layers_of(outline)) > 1e8:
                continue
            torch.manual_seed(1)
            model = model_class(small)._from_config(outline.config, dtype=torch.float32)
            with torch.no_grad():
                for param in model.parameters():
                    spread = param.shape[-1] ** -0.5 / 2 if param.dim() > 1 else 0.1
                    param.add_(torch.randn_like(param) * spread)
            logits = model(torch.ones(1, 4, dtype=torch.long), use_cache=False).logits
            logits.square().sum().backward()
            model.generation_config = transformers.GenerationConfig()
            model.to(dtype).save_pretrained(folder)
            return folder
        except Exception as error:
            failure = error
    raise failure


def _with_positions(settings):
    return {
        key: _with_positions(value)
        if isinstance(value, dict)
        else (4 * SEQ_LEN if key == "max_position_embeddings" else value)
        for key, value in settings.items()
    }


def _with_small_towers(settings):
    small = {"num_hidden_layers": 1, "depth": 1, "intermediate_size": 16}
    towers = {
        key: value | {name: size for name, size in small.items() if name in value}
        for key, value in settings.items()
        if key in ("vision_config", "audio_config") and value
    }
    return settings | towers


def load(folder, **options):
    """In fp32 with dropout off, and with no tensor missing or left over."""
    settings = json.loads((folder / "config.json").read_text())
    model, report = getattr(transformers, settings["architectures"][0]).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not any(report.values()), report
    return model.eval()


def summed_loss(model, sequences):
    total = 0.0
    for tokens, labels, positions in zip(*sequences, strict=True):
        for start, stop in pairwise([*np.flatnonzero(positions == 0), len(tokens)]):
            ids, targets = (torch.tensor(array[start:stop]) for array in (tokens, labels))
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            total = total + F.cross_entropy(logits, targets, reduction="sum")
    return total
