"""The shape of a transformer of one of the built-in families."""

from dataclasses import dataclass

from trainer.config.schema import ModelConfig
from trainer.errors import InputError

GPT2_POSITIONS = 1024


@dataclass(frozen=True)
class Llama3Rope:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    tie_embeddings: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0  # only planned, to compare with published runs
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Rope | None = None
    norm_eps: float = 1e-5
    init_std: float = 0.02
    attention: str = "fused"
    positions: int = 0  # rows of learned positions; 0 under RoPE
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    padding_token: int | None = None  # looking it up gives its row no gradient

    @property
    def gated(self) -> bool:
        """RMSNorm, RoPE and SwiGLU, where GPT-2 has LayerNorm, learned positions and GELU."""
        return self.family != "gpt2"

    @property
    def qk_norm(self) -> bool:
        return self.family == "qwen3"


def builtin_architecture(model: ModelConfig, seq_len: int) -> Architecture:
    family = model.family or "llama"
    if not (model.layers and model.hidden and model.heads and model.vocab):
        raise InputError("Set model.layers, model.hidden, model.heads and model.vocab above 0.")
    gpt2, kv_heads = family == "gpt2", model.kv_heads or model.heads
    step = model.heads if gpt2 else 2 * model.heads
    if model.hidden % step:
        raise InputError(
            f"model.hidden={model.hidden} does not give model.heads={model.heads} heads of "
            f"{'equal' if gpt2 else 'equal, even'} size. Use a multiple of {step}, such as "
            f"model.hidden={-(-model.hidden // step) * step}."
        )
    if model.heads % kv_heads or (gpt2 and kv_heads != model.heads):
        rule = "is not, as gpt2 needs," if gpt2 else "does not divide"
        raise InputError(
            f"model.kv_heads={kv_heads} {rule} model.heads={model.heads}. "
            f"Use model.kv_heads={model.heads}."
        )
    return Architecture(
        family=family,
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=kv_heads,
        head_dim=model.hidden // model.heads,
        mlp=model.mlp or (4 * model.hidden if gpt2 else -(-model.hidden // 24) * 64),
        vocab=model.vocab,
        tie_embeddings=gpt2 if model.tie_embeddings is None else model.tie_embeddings,
        dropout=model.dropout or 0.0,
        attention_dropout=model.attention_dropout,
        rope_theta=model.rope_theta or Architecture.rope_theta,
        norm_eps=model.norm_eps or Architecture.norm_eps,
        init_std=model.init_std or Architecture.init_std,
        attention=model.attention,
        positions=max(seq_len, GPT2_POSITIONS) if gpt2 else 0,
        qkv_bias=family in ("qwen2", "gpt2"),
        out_bias=gpt2,
        mlp_bias=gpt2,
    )
