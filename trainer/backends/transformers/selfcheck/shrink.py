"""A small copy of a model's settings that keeps its kinds of layer and its heads' sizes."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from trainer.backends.transformers.skeleton import Json, full_settings, layer_kinds

VOCAB = 128

_LAYERS = re.compile(r"(num|n)_(hidden_)?(layers?|blocks)|decoder_layers|num_decoder_layers")
_HEADS = re.compile(r"(^|_)(heads|query_groups)(_per_layer)?$|^n_head|num_.*heads")
_WIDTH = re.compile(
    r"(attention_)?hidden_size|n_embd|n_embed|d_model|emb_dim|embed_dim|embedding_(dim|size)"
    r"|word_embed_proj_dim|lru_width|mamba_d_ssm"
)
_INNER = re.compile(r"intermediate|ffn|(^|_)d_?ff$|n_inner|lora_rank|mlp_dim|expert_(dim|hidden)")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts")
_CHOSEN = re.compile(r"experts_per_tok|moe_top_?k|moe_k$|top_k_experts|^top_k$")
_LENGTH = re.compile(r"window|chunk|index_topk|position_embeddings|floor_scale")
_CONTEXT = re.compile(r"position_embeddings|n_positions|max_seq_len|max_target_positions")


def mapped(settings: Json, change: Callable[[str, Any], Any]) -> Json:
    return {
        key: mapped(value, change) if isinstance(value, dict) else change(key, value)
        for key, value in settings.items()
    }


def _numbers(settings: Json, change: Callable[[str, int], int]) -> Json:
    """Change each positive whole number, also in lists."""

    def each(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [each(key, item) for item in value]
        return change(key, value) if type(value) is int and value > 0 else value

    return mapped(settings, each)


def shrunken(model: Any, seq_len: int, length: int, width: float = math.inf) -> Iterator[Json]:
    """Candidates, the smallest first. Their windows lie within a test of `length` tokens.

    Where the heads do not determine the hidden size, that of the first is at most `width`.
    """
    return _candidates(model, partial(_visible, seq_len, length), width)


def shrunken_for_trees(
    model: Any, longest: int | None, length: int, width: float
) -> Iterator[Json]:
    """The same candidates for a tree, whose documents have up to `length` positions in the test.

    A microbatch may pass any limit, and a document those below `longest`. So a context that no
    document passes is made just long enough for the test's documents, and not for their tree.
    """
    text = model.config.get_text_config(decoder=True)
    has_rope = bool(getattr(text, "rope_parameters", None))

    def limit(key: str, value: Any) -> Any:
        if not (_CONTEXT.search(key) and type(value) is int and value > 1):
            return _visible(math.inf, length, key, value)
        is_passed = has_rope and value < (longest or math.inf)
        return length // 3 if is_passed else length

    return _candidates(model, limit, width)


def _visible(reach: float, length: int, key: str, value: Any) -> Any:
    """A limit that training would reach must be reached by the test too."""
    if "softcap" in key and value:
        return 1.0
    if key.endswith("chunk_size") and "attention" not in key and value:
        return min(value, max(2, length // 3))  # of a scan, which would pad the test to it
    reached = _LENGTH.search(key) and type(value) is int and 1 < value < reach
    return min(value, max(2, length // 3)) if reached and "layers" not in key else value


def _candidates(model: Any, limit: Callable[[str, Any], Any], width: float) -> Iterator[Json]:
    settings = full_settings(model)
    text = model.config.get_text_config(decoder=True)
    inner = next((key for key, value in vars(model.config).items() if value is text), None)
    own = settings[inner] if inner else settings
    kinds = layer_kinds(model, sizes=False)
    fewest = max(3, *(kinds.index(kind) + 1 for kind in kinds))
    forms = [(settings, form) for form in (_narrow(_thin(own)), _thin(own), own)]
    narrowest = forms[0][1]
    if _has_free_width(own) and narrowest["hidden_size"] > width:
        forms.insert(0, (_with_short_tower(settings), narrowest | {"hidden_size": width}))
    for layers in dict.fromkeys((min(fewest, len(kinds)), len(kinds))):
        for around, narrow in forms:
            small = mapped(_shallow(narrow, len(kinds), layers), limit)
            whole = around | {inner: small} if inner else small
            yield whole if narrow is own else _with_tokens_in_range(whole)


def _has_free_width(settings: Json) -> bool:
    """Whether the published sizes show that the hidden size need not be that of all heads."""
    keys = "hidden_size", "num_attention_heads", "head_dim"
    if any(type(settings.get(key)) is not int for key in keys):
        return False
    return bool(settings["hidden_size"] != settings["num_attention_heads"] * settings["head_dim"])


def _with_short_tower(settings: Json) -> Json:
    """Text never enters a vision tower, but every copy of the model builds it."""
    if not isinstance(tower := settings.get("vision_config"), dict):
        return settings
    depths = tower.keys() & {"depth", "num_hidden_layers"}
    return settings | {"vision_config": tower | dict.fromkeys(depths, 1)}


def _shallow(settings: Json, layers: int, kept: int) -> Json:
    def cut(key: str, value: Any) -> Any:
        if isinstance(value, list | str) and len(value) == layers and "token" not in key:
            return value[:kept] if isinstance(value, list) or "pattern" in key else value
        if isinstance(value, list) and re.search(r"layers?(_ids|_indices|_idxs?)?$", key):
            return [n for n in value if type(n) is not int or n < kept]
        return kept if _LAYERS.fullmatch(key) and value == layers else value

    return settings if kept == layers else mapped(settings, cut)


def _thin(settings: Json) -> Json:
    """Shrink the sizes that no other size depends on."""

    def small(key: str, value: int) -> int:
        rules = (
            ("vocab" in key, VOCAB),
            (_INNER.search(key) and value >= 64, 64),
            (_EXPERTS.search(key), 8),
            (_CHOSEN.search(key) or key in ("n_group", "num_expert_group"), 2),
            (key == "topk_group", 1),
        )
        return min(value, next((most for applies, most in rules if applies), value))

    return _numbers(settings, small)


def _narrow(settings: Json) -> Json:
    """Divide the width and every number of heads by one factor, which keeps their relations."""
    widths = []
    heads = []

    def note(key: str, value: int) -> int:
        if _WIDTH.fullmatch(key):
            widths.append(value)
        if _HEADS.search(key) and not re.search("key|kv|group|index", key):
            heads.append(value)
        return value

    _numbers(settings, note)
    common = math.gcd(*widths, *heads)
    least = min(heads, default=min(widths, default=0) // 32)
    # The experts' grouped product needs rows that are a multiple of 16 bytes.
    whole = (n for n in range(2, least // 2 + 1) if common % n == 0)
    aligned = [n for n in whole if not any(width // n % 8 for width in widths)]
    factor = max(aligned, default=least if least and common % least == 0 else 1)  # or a single head
    queries = max(heads, default=0) // factor

    def small(key: str, value: int) -> int:
        if _HEADS.search(key) or key in ("n_groups", "mamba_n_groups", "o_groups"):
            divided = max(1, value // factor)
            return divided if value % factor == 0 else math.gcd(divided, queries)
        return value // factor if _WIDTH.fullmatch(key) else value

    return _numbers(settings, small)


def _with_tokens_in_range(settings: Json) -> Json:
    def moved(key: str, value: int) -> int:
        return min(value, VOCAB - 1) if re.search(r"token_(id|index)s?$|pad_index", key) else value

    return _numbers(settings, moved)
