"""Finds the linear maps in a layer's parameters, also where the library stores several as one."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.models.parameters import Matrices

ROUTER = re.compile(r"router|(^|\.)gate(\.|$)|expert_gate")

# From the module that holds a fused map and its number of outputs, the sizes for `Matrices`.
_Sizes = Callable[[Any, int], tuple[int, ...]]


def _blocks(count: int) -> _Sizes:
    return lambda module, outputs: (outputs // count,) * count


def _three_in_each_head(module: Any, outputs: int) -> tuple[int, ...]:
    return (getattr(module, "head_size", None) or module.head_dim,) * 3


def _queries_first(module: Any, outputs: int) -> tuple[int, ...]:
    queries = (getattr(module, "o_proj", None) or module.out_proj).in_features
    keys = (outputs - queries) // 2
    return queries, keys, keys


def _falcon(module: Any, outputs: int) -> tuple[int, ...]:
    groups = module.num_kv_heads  # each has one head of keys and one of values
    return outputs // groups - 2 * module.head_dim, module.head_dim, module.head_dim


def _big_code(module: Any, outputs: int) -> tuple[int, ...]:
    if module.multi_query:
        return module.embed_dim, module.kv_dim, module.kv_dim
    return _three_in_each_head(module, outputs)


def _delta_net(module: Any, outputs: int) -> tuple[int, ...]:
    values = module.value_dim // module.num_k_heads
    return module.head_k_dim, module.head_k_dim, values, values


def _latent(module: Any, outputs: int) -> tuple[int, ...]:
    return module.qk_nope_head_dim, module.v_head_dim


# By the class of the module that holds the map, and its name there. The first match counts.
_FUSED: dict[str, _Sizes] = {
    r"(GPT2)?Attention\.c_attn": _blocks(3),
    r"GPTBigCodeAttention\.c_attn": _big_code,
    r"CodeGenAttention\.qkv_proj": lambda module, outputs: (outputs // 3 // module.mp_num,) * 3,
    r"MiniMaxLightningAttention\.qkv_proj": _three_in_each_head,
    r"(Phi\w+|Ergo|Dbrx|Mpt)Attention\.(qkv_proj|Wqkv)": _queries_first,
    r"FalconAttention\.query_key_value": _falcon,
    r"(Bloom|GPTNeoX\w*|Persimmon)Attention\.query_key_value": _three_in_each_head,
    r"JetMoeAttention\.kv_proj": _blocks(2),
    r"\w+\.kv_b_proj": _latent,
    r"Qwen(3Next|3_5\w*|4\w*)Attention\.q_proj": lambda module, _: (module.head_dim,) * 2,  # gated
    r"\w+\.in_proj_qkv": lambda module, _: (module.key_dim, module.key_dim, module.value_dim),
    r"\w+\.in_proj_qkvz": _delta_net,
    r"\w+\.gate_up_proj|\w+(MLP|MoE)\.(input_linear|Wi)": _blocks(2),
    r"DbrxExpertGLU\.[wv]\d": lambda module, _: (module.ffn_hidden_size,) * module.moe_num_experts,
}


def matrices_in(layers: nn.Module, path: str) -> Matrices | None:
    """How this weight holds maps, or None for a router, table, convolution or vector."""
    weight = layers.get_parameter(path)
    stored_in = layers.get_submodule(path.rpartition(".")[0])
    is_stack = weight.dim() == 3 and "Expert" in type(stored_in).__name__
    if not (weight.dim() == 2 or is_stack) or 1 in weight.shape[-2:]:
        return None
    if ROUTER.search(path) or isinstance(stored_in, nn.Embedding):
        return None
    is_llama4 = type(stored_in).__name__ == "Llama4TextExperts"  # it does not declare its layout
    transposed = isinstance(stored_in, Conv1D) or getattr(stored_in, "is_transposed", is_llama4)
    dim = -1 if transposed else -2
    if path.endswith("gate_up_proj") and not getattr(stored_in, "is_concatenated", True):
        return Matrices((1, 1), dim)
    holder, _, name = path.removesuffix(".weight").rpartition(".")
    module = layers.get_submodule(holder)
    for pattern, sizes_of in _FUSED.items():
        if re.fullmatch(pattern, f"{type(module).__name__}.{name}"):
            sizes = sizes_of(module, weight.shape[dim])
            if all(sizes) and weight.shape[dim] % sum(sizes) == 0:
                return Matrices(sizes, dim)
    return Matrices()
