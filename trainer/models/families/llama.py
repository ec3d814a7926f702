"""Llama: RMSNorm, RoPE, grouped heads and SwiGLU. Most other families start from it."""

import math
from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.blocks.attention import AttentionBlock, Rope
from trainer.models.blocks.residual import ResidualStream
from trainer.models.family import Family, require_whole_heads
from trainer.models.settings import Settings, read_rope

NO_WINDOW = "Stagewise computes no sliding window or other partial attention for this family."


class Llama(Family):
    model_class = "LlamaForCausalLM"
    defaults = {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11_008,
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    }
    body_prefix = "model."
    hub_names = {
        "embedding.weight": "embed_tokens.weight",
        "head.norm": "norm",
        "attention": "self_attn",
        "attention.norm": "input_layernorm",
        "mlp.norm": "post_attention_layernorm",
    }
    norm = "rms"
    activation = "swiglu"

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        if not model.head_dim:
            require_whole_heads(given, 2 * given.heads, "equal, even")
        elif model.head_dim % 2:
            raise InputError(
                f"model.head_dim={model.head_dim} is odd, and RoPE turns features in pairs. "
                f"Use model.head_dim={model.head_dim + 1}."
            )
        if given.heads % given.kv_heads:
            raise InputError(
                f"model.kv_heads={given.kv_heads} does not divide model.heads={given.heads}. "
                f"Use model.kv_heads={given.heads}."
            )
        # By default the MLP is 8/3 times as wide as the hidden state, up to a multiple of 64.
        return replace(given, mlp=given.mlp or math.ceil(given.hidden / 24) * 64)

    def read(self, settings: Settings, model: ModelConfig) -> Architecture:
        settings.only("hidden_act", "silu", "swish")
        hidden = settings.count("hidden_size")
        heads = settings.count("num_attention_heads")
        kv_heads = settings.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise settings.refusal("num_key_value_heads", f"It must divide the {heads} heads.")
        head_dim = settings.count("head_dim", hidden // heads)
        if head_dim % 2:
            key = "head_dim" if settings.get("head_dim") else "hidden_size"
            raise settings.refusal(
                key, f"RoPE needs heads of even size, and these have {head_dim}."
            )
        theta, scaling = read_rope(settings)
        vocab = settings.count("vocab_size")
        padding = settings.get("pad_token_id")
        padded = type(padding) is int and -vocab <= padding < vocab
        return Architecture(
            family=settings.get("model_type"),
            layers=settings.layers("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            mlp=settings.count("intermediate_size"),
            vocab=vocab,
            rope_theta=theta,
            rope_scaling=scaling,
            norm_eps=settings.number("rms_norm_eps"),
            padding_token=padding % vocab if padded else None,
            sliding_window=self.read_window(settings),
            **self.read_biases(settings),
        )

    def read_biases(self, settings: Settings) -> dict[str, Any]:
        biased = settings.flag("attention_bias")
        return {"qkv_bias": biased, "out_bias": biased, "mlp_bias": settings.flag("mlp_bias")}

    def read_window(self, settings: Settings) -> int | None:
        if settings.get("sliding_window"):
            raise settings.unsupported("sliding_window", NO_WINDOW)
        settings.all_layers("layer_types", "full_attention", NO_WINDOW)
        return None

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        return {
            "num_hidden_layers": architecture.layers,
            "hidden_size": architecture.hidden,
            "num_attention_heads": architecture.heads,
            "num_key_value_heads": architecture.kv_heads,
            "head_dim": architecture.head_dim,
            "intermediate_size": architecture.mlp,
            "max_position_embeddings": seq_len,
            "hidden_act": "silu",
            "rms_norm_eps": architecture.norm_eps,
            "rope_theta": architecture.rope_theta,
        }

    def attention(self, architecture: Architecture, stream: ResidualStream) -> AttentionBlock:
        rope = Rope(architecture.rope_theta, architecture.rope_scaling)
        return replace(super().attention(architecture, stream), rope=rope)


FAMILY = Llama()
