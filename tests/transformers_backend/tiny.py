"""Tiny random models of any architecture, and `transformers` alone on their separate documents."""

import json
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from trainer.backends.transformers.selfcheck.shrink import shrunken
from trainer.backends.transformers.skeleton import (
    cleaned,
    layers_of,
    model_class,
    size_of,
    skeleton,
)
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.folder import offered
from trainer.data.prepare import open_data

SEQ_LEN, BATCH, LR, CLIP = 20, 4, 0.5, 0.02
SMALL = dict.fromkeys(["hidden_size", "n_embd", "word_embed_proj_dim"], 32)
SMALL |= dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "num_key_value_heads"], 2)
SMALL |= dict.fromkeys(["head_dim", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"], 16)
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "qk_head_dim": 32}
SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "intermediate_size": 64}
# The library's defaults for these are no working model, or lack a kind of layer.
MENDED = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
}


def default_settings(kind, **changes):
    config = transformers.CONFIG_MAPPING[kind](**MENDED.get(kind, {}) | changes)
    if getattr(config, "is_decoder", True) is False:  # BERT and its kin
        config.is_decoder = True
    return cleaned(json.loads(config.to_json_string(use_diff=False))) | {"model_type": kind}


def small_settings(kind, **changes):
    """The defaults with small heads too, which shrinking keeps, and so quick enough for tests."""

    def small(settings):
        return {
            key: small(value) if isinstance(value, dict) else SMALL.get(key, value)
            for key, value in settings.items()
        }

    return small(default_settings(kind)) | changes


def save_tiny(settings, folder, dtype=torch.float32, most_values=1e8):
    """Save the first shrunken copy that runs. Norms, biases and gates are random too."""
    failure = ValueError("No shrunken copy is small enough.")
    for small in shrunken(skeleton(settings, "eager"), 2**31, SEQ_LEN):
        small = _with_small_towers(_with_positions(small))
        try:
            outline = skeleton(small, "eager")
            if size_of(outline) > 1e8 + most_values or size_of(layers_of(outline)) > most_values:
                continue
            torch.manual_seed(1)
            model = model_class(small)._from_config(outline.config, dtype=torch.float32)
            with torch.no_grad():
                for name, param in model.named_parameters():
                    spread = param.shape[-1] ** -0.5 / 2 if param.dim() > 1 else 0.1
                    param.add_(torch.randn_like(param) * spread)
                    if "q_norm" in name:  # unscaled attention would be so sharp that it is chaotic
                        param.mul_(0.1)
                for name, buffer in model.named_buffers():
                    if name.endswith("bias") and buffer.is_floating_point() and buffer.dim() == 1:
                        buffer.normal_(0, 0.1)  # a router's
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


def have_same_statistics(ours, theirs):
    """Constants are equal. Random values agree within six standard errors, and in their zeros."""
    ours, theirs = ours.float(), theirs.float()
    if theirs.min() == theirs.max() and theirs.numel() > 1:
        return ours.equal(theirs)
    if theirs.numel() < 8:  # too few to tell their spread
        return ours.isfinite().all() and len(ours.unique()) == len(theirs.unique())
    error = 6 * theirs.std() / theirs.numel() ** 0.5
    is_alike = abs(ours.mean() - theirs.mean()) <= error * 2**0.5
    is_alike &= abs(ours.std() - theirs.std()) <= error
    by_chance = 2 + theirs.numel() // 2**21  # about one draw in 2**24 is exactly 0
    zeros = abs((ours == 0).sum() - (theirs == 0).sum())  # such as a padding token's row
    return is_alike and zeros <= by_chance


def summed_loss(model, sequences, place=None):
    """The list `place` holds the running document's sequence and start."""
    total, place = 0.0, [] if place is None else place
    for sequence, (tokens, labels, positions) in enumerate(zip(*sequences, strict=True)):
        for start, stop in pairwise([*np.flatnonzero(positions == 0).tolist(), len(tokens)]):
            place[:] = sequence, start
            ids, targets = (torch.tensor(array[start:stop]) for array in (tokens, labels))
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            total = total + F.cross_entropy(logits, targets, reduction="sum")
    return total


def loss_of_examples(step, model, place):
    """As `summed_loss`, for the examples of each of a step's sequences."""
    total = 0.0
    for sequence, examples in enumerate(step):
        start = 0
        for tokens, trained in (each for example in examples for each in example.documents()):
            place[:] = sequence, start
            start += len(tokens)
            ids = torch.tensor(tokens).long()
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
            losses = F.cross_entropy(logits, ids[1:], reduction="none")
            total = total + losses[torch.tensor(trained[1:])].sum()
    return total


def documents(folder, vocab=100):
    """Overrides that train with clipped SGD on packed documents of 1 to 13 tokens."""
    tokens = np.random.default_rng(0).integers(4, vocab, 40 * SEQ_LEN)
    tokens[np.cumsum([7, 3, 13, 1, 9] * 20)] = 3
    np.save(folder / "tokens.npy", tokens.astype(np.uint16))
    overrides = (
        f"data.seq_len={SEQ_LEN} data.eos_id=3 train.global_batch_size={BATCH} "
        f"train.precision=fp32 optim=sgd optim.lr={LR} optim.clip={CLIP} optim.lr_decay=constant "
        "optim.warmup_steps=0 model.backend=transformers"
    )
    return [f"data.path={folder / 'tokens.npy'}", *overrides.split()]


def sgd(model, run, steps):
    """Train on the sequences that a run read, and return each step's loss."""
    data = open_data(stored_config(offered(run)[0].manifest.config), 2**16)[0]
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.SGD(params, LR), {}
    for step in range(1, steps + 1):
        sequences = data.read((step - 1) * BATCH, BATCH)
        assert (sequences.positions == 0).sum() > 2 * BATCH
        optimizer.zero_grad()
        loss = summed_loss(model, sequences) / (sequences.labels >= 0).sum()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(params, CLIP) > CLIP
        optimizer.step()
        losses[step] = loss.item()
    return losses
