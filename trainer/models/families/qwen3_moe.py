"""Qwen3-MoE: Qwen3 with a mixture of experts in all layers, or in some."""

from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.families.llama import NO_WINDOW
from trainer.models.families.qwen3 import Qwen3
from trainer.models.family import with_experts
from trainer.models.settings import Settings, read_experts, write_experts


class Qwen3Moe(Qwen3):
    model_class = "Qwen3MoeForCausalLM"
    defaults = Qwen3.defaults | {
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "router_aux_loss_coef": 0.001,
    }
    aliases = {"num_experts": "num_local_experts"}
    mixture_names = "mlp", "gate_proj", "up_proj", "down_proj"

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        return with_experts(super().configured(given, model, seq_len), model, self.defaults)

    def read(self, settings: Settings, model: ModelConfig) -> Architecture:
        dense = super().read(settings, model)
        every = settings.count("decoder_sparse_step", 1)
        if not isinstance(listed := settings.get("mlp_only_layers", []), list):
            raise settings.refusal("mlp_only_layers", "It must be a list of layers.")
        plain = tuple(n for n in range(dense.layers) if n in listed or (n + 1) % every)
        if len(plain) == dense.layers or not settings.get("num_local_experts"):
            return dense
        return replace(
            dense,
            **read_experts(settings, "moe_intermediate_size"),
            dense_layers=plain,
            normalize_choices=settings.flag("norm_topk_prob"),
        )

    def read_window(self, settings: Settings) -> int | None:
        if settings.flag("use_sliding_window") and settings.get("sliding_window"):
            raise settings.unsupported("use_sliding_window", NO_WINDOW)
        return None

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        own = write_experts(architecture, "moe_intermediate_size")
        own |= {"num_experts": architecture.experts}
        own |= {"norm_topk_prob": architecture.normalize_choices}
        return super().write(architecture, seq_len) | own


FAMILY = Qwen3Moe()
