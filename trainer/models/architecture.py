"""The numbers that tell one model of a native family from another."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeScaling:
    """RoPE's frequencies are divided by `factor`. Except under `linear`, that holds in full only
    for those that make at most `low_turns` in the original context, and not from `high_turns`."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    low_turns: float = 0.0
    high_turns: float = 0.0
    original_positions: int = 0
    amplitude: float = 1.0  # by which yarn multiplies queries and keys
    truncate: bool = True  # whether yarn's ramp starts and ends at whole frequencies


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
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    init_std: float = 0.02
    attention: str = "fused"
    sliding_window: int | None = None  # the tokens that a query sees, itself included
    positions: int = 0  # rows of learned positions; 0 under RoPE
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    padding_token: int | None = None  # looking it up gives its row no gradient
    experts: int = 0
    experts_per_token: int = 0
    expert_mlp: int = 0
    dense_layers: tuple[int, ...] = ()  # those of a mixture that have a plain MLP
    normalize_choices: bool = True  # whether the weights of a token's experts add up to 1
    router_loss: float = 0.0  # its weight
