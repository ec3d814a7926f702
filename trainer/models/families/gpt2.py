"""GPT-2: LayerNorm, learned positions, GELU, and a bias on every projection."""

from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.architecture import Architecture
from trainer.models.family import Family, require_whole_heads
from trainer.models.settings import Settings

_BIASES: dict[str, Any] = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}


class Gpt2(Family):
    model_class = "GPT2LMHeadModel"
    defaults = {
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    attention_dropout_key = "attn_pdrop"
    body_prefix = "transformer."
    hub_names = {
        "embedding.weight": "wte.weight",
        "embedding.positions": "wpe.weight",
        "head.norm": "ln_f",
        "layers": "h",
        "attention": "attn",
        "attention.norm": "ln_1",
        "mlp.norm": "ln_2",
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "c_attn"),
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    }
    transposed = True
    scaled_by_depth = ("o_proj.weight", "down_proj.weight")
    norm = "layer"
    activation = "gelu"

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        require_whole_heads(given, given.heads, "equal")
        if given.head_dim * given.heads != given.hidden:
            raise InputError(
                f"model.head_dim={given.head_dim} does not apply to gpt2, whose heads divide "
                "model.hidden among them. Leave it out."
            )
        if given.kv_heads != given.heads:
            raise InputError(
                f"model.kv_heads={given.kv_heads} differs from model.heads={given.heads}, and gpt2 "
                f"has no grouped heads. Use model.kv_heads={given.heads}."
            )
        return replace(
            given,
            mlp=given.mlp or 4 * given.hidden,
            tie_embeddings=model.tie_embeddings is not False,
            positions=max(seq_len, self.defaults["n_positions"]),
            **_BIASES,
        )

    def read(self, settings: Settings, model: ModelConfig) -> Architecture:
        settings.only("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        settings.only("scale_attn_weights", True)
        settings.only("scale_attn_by_inverse_layer_idx", False)
        settings.only("add_cross_attention", False)
        hidden = settings.count("n_embd")
        heads = settings.count("n_head")
        if hidden % heads:
            raise settings.refusal("n_head", f"It must divide n_embd={hidden}.")
        dropout = settings.probability("resid_pdrop")
        if model.dropout is None and settings.probability("embd_pdrop") != dropout:
            rule = f"The native family has one rate, such as model.dropout={dropout}."
            raise settings.unsupported("embd_pdrop", rule)
        return Architecture(
            family="gpt2",
            layers=settings.layers("n_layer"),
            hidden=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            mlp=settings.count("n_inner", 4 * hidden),
            vocab=settings.count("vocab_size"),
            dropout=dropout,
            norm_eps=settings.number("layer_norm_epsilon"),
            positions=settings.count("n_positions"),
            **_BIASES,
        )

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        return {
            "n_layer": architecture.layers,
            "n_embd": architecture.hidden,
            "n_head": architecture.heads,
            "n_inner": architecture.mlp,
            "n_positions": architecture.positions,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": architecture.norm_eps,
            "embd_pdrop": architecture.dropout,
            "resid_pdrop": architecture.dropout,
            "attn_pdrop": 0.0,
        }


FAMILY = Gpt2()
