"""Tiny `transformers` models, and training them in one process."""

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB, SEQ_LEN, BATCH, LR, CLIP = 259, 16, 4, 0.5, 0.5
PAD = 200
_GATED = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 40,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": _GATED
    | {"rope_parameters": _LLAMA3, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": _GATED | {"sliding_window": 5},
    "qwen2": _GATED | {"tie_word_embeddings": True, "pad_token_id": PAD},
    "qwen3": _GATED | {"head_dim": 12, "num_key_value_heads": 1},
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_inner": 40, "n_positions": 24},
}
_SPARSE = _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": _SPARSE,
    "qwen3_moe": _SPARSE
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 24},
}


def save_tiny(family, folder, dtype=torch.float32, shard_size="1GB", **settings):
    """Biases and norms are random too, or mixing them up would go unseen."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **tokens | (FAMILIES | MIXTURES)[family] | settings)
    )
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param) * 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(folder):
    """In fp32 with dropout off, and with no tensor missing or left over."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def token_file(folder, tokens=None):
    """The tokens, and the overrides that train on them in order with plain SGD."""
    if tokens is None:
        tokens = np.random.default_rng(0).integers(0, VOCAB, 4 * BATCH * SEQ_LEN + 1)
        tokens[3::20] = PAD
    np.save(folder / "tokens.npy", np.asarray(tokens, np.uint16))
    overrides = (
        f"data.seq_len={SEQ_LEN} data.shuffle=false data.document_mask=false model.dropout=0 "
        f"train.global_batch_size={BATCH} train.micro_batch_size=1 train.precision=fp32 "
        f"optim=sgd optim.lr={LR} optim.clip={CLIP} optim.lr_decay=constant optim.warmup_steps=0"
    )
    return torch.as_tensor(tokens), [f"data.path={folder / 'tokens.npy'}", *overrides.split()]


def loss_at(model, tokens, step):
    rows = tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)[(step - 1) * BATCH : step * BATCH]
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def sgd(model, tokens, steps):
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.SGD(params, LR), {}
    for step in steps:
        optimizer.zero_grad()
        loss = loss_at(model, tokens, step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, CLIP)
        optimizer.step()
        losses[step] = loss.item()
    return losses


def assert_match(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    everything = torch.cat([tensor.flatten() for tensor in theirs.values()]).norm()
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= 1e-5 * tensor.norm() + 1e-7 * everything, name
