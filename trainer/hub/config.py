"""A Hugging Face config.json as an Architecture, read as `transformers` reads it."""

from dataclasses import replace

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture, Llama3Rope
from trainer.models.settings import CLASSES, Settings, read_settings

_MOST_LAYERS = 10_000


def _rope(settings: Settings) -> tuple[float, Llama3Rope | None]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.get(key, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise settings.unsupported(key, "Stagewise computes one kind of RoPE for all layers.")
    outer = {name: settings.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = Settings(settings.shown, {**outer, "rope_type": given.get("type"), **given})
    rope.only("rope_type", "default", "llama3")
    rope.only("partial_rotary_factor", 1.0)
    settings.only("rope_interleaved", False)
    theta = rope.number("rope_theta", Architecture.rope_theta)
    if rope.get("rope_type") != "llama3":
        return theta, None
    trained = "original_max_position_embeddings"
    positions = settings.count(
        trained, rope.count(trained, settings.count("max_position_embeddings"))
    )
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return theta, Llama3Rope(rope.number("factor"), low, high, positions)


def _check_full_attention(settings: Settings, layers: int) -> None:
    what = "Stagewise does not compute sliding windows or other partial attention."
    kinds = settings.get("layer_types")
    windowed = settings.flag("use_sliding_window") and settings.get("sliding_window")
    if kinds is None:
        if windowed and settings.count("max_window_layers", 28, least=0) < layers:
            raise settings.unsupported("use_sliding_window", what)
    elif not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise settings.unsupported("use_sliding_window" if windowed else "layer_types", what)
    if settings.get("model_type") == "llama" and settings.get("sliding_window"):
        raise settings.unsupported("sliding_window", what)


def _gated(settings: Settings, family: str) -> Architecture:
    settings.only("hidden_act", "silu", "swish")
    layers, hidden = settings.count("num_hidden_layers"), settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.refusal("num_key_value_heads", f"It must divide the {heads} heads.")
    head_dim = settings.count("head_dim", hidden // heads)
    if head_dim % 2:
        key = "head_dim" if settings.get("head_dim") else "hidden_size"
        raise settings.refusal(key, f"RoPE needs heads of even size, and these have {head_dim}.")
    _check_full_attention(settings, layers)
    theta, scaling = _rope(settings)
    vocab, padding = settings.count("vocab_size"), settings.get("pad_token_id")
    padded = type(padding) is int and -vocab <= padding < vocab
    biased = family != "qwen2" and settings.flag("attention_bias")
    return Architecture(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=settings.count("intermediate_size"),
        vocab=vocab,
        rope_theta=theta,
        rope_scaling=scaling,
        norm_eps=settings.number("rms_norm_eps"),
        qkv_bias=biased or family == "qwen2",
        out_bias=biased,
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
        padding_token=padding % vocab if padded else None,
    )


def _gpt2(settings: Settings, model: ModelConfig) -> Architecture:
    settings.only("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    settings.only("scale_attn_weights", True)
    settings.only("scale_attn_by_inverse_layer_idx", False)
    settings.only("add_cross_attention", False)
    hidden, heads = settings.count("n_embd"), settings.count("n_head")
    if hidden % heads:
        raise settings.refusal("n_head", f"It must divide n_embd={hidden}.")
    dropout = settings.probability("resid_pdrop")
    if model.dropout is None and settings.probability("embd_pdrop") != dropout:
        raise settings.refusal(
            "embd_pdrop",
            f"That is not its resid_pdrop={dropout}, and Stagewise has one rate for both. "
            f"Choose it, as in model.dropout={dropout}.",
        )
    return Architecture(
        family="gpt2",
        layers=settings.count("n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        mlp=settings.count("n_inner", 4 * hidden),
        vocab=settings.count("vocab_size"),
        dropout=dropout,
        norm_eps=settings.number("layer_norm_epsilon"),
        positions=settings.count("n_positions"),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def pretrained_architecture(model: ModelConfig) -> Architecture:
    """Reads config.json alone, and refuses whatever would be computed differently here."""
    settings = read_settings(model)
    family = settings.get("model_type")
    classes = settings.get("architectures", [])
    # The headless class is a language model too where its embedding is tied.
    known = (CLASSES[family].lower(), f"{family}model")
    if not isinstance(classes, list) or any(str(name).lower() not in known for name in classes):
        raise settings.unsupported("architectures", f"Stagewise imports {CLASSES[family]}.")
    if settings.get("quantization_config"):
        raise settings.refusal("quantization_config", "Use the model's unquantized weights.")
    if "AutoModel" in str(settings.get("auto_map")):
        raise settings.unsupported("auto_map", "That asks for remote code, which never runs here.")
    settings.only("is_causal", True)
    shape = _gpt2(settings, model) if family == "gpt2" else _gated(settings, family)
    if shape.layers > _MOST_LAYERS:
        key = "num_hidden_layers" if shape.gated else "n_layer"
        raise settings.refusal(key, f"The limit is {_MOST_LAYERS:,} layers.")
    return replace(
        shape,
        tie_embeddings=settings.flag("tie_word_embeddings"),
        dropout=shape.dropout if model.dropout is None else model.dropout,
        attention=model.attention,
    )


def length_notice(model: ModelConfig, seq_len: int) -> str | None:
    """What to tell the user about sequences that are longer than the model was made for."""
    settings = read_settings(model)
    length = settings.get("max_position_embeddings")
    if settings.get("model_type") == "gpt2" or type(length) is not int or seq_len <= length:
        return None
    return (
        f"data.seq_len={seq_len} is more than the max_position_embeddings={length} of "
        f"{settings.shown}. RoPE is not rescaled, so the loss at later positions may start high. "
        f"An exported model will have max_position_embeddings={seq_len}."
    )


def dropout_notice(model: ModelConfig) -> str | None:
    """What to tell the user, once, about a model that asks for attention dropout."""
    settings = read_settings(model)
    key = "attn_pdrop" if settings.get("model_type") == "gpt2" else "attention_dropout"
    if not settings.probability(key):
        return None
    return (
        f"{settings.shown} asks for attention dropout ({key}={settings.get(key)}), which is not "
        "applied. model.dropout covers embeddings and residuals."
    )
