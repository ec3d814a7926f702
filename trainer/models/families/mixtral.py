"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.families.mistral import Mistral
from trainer.models.family import with_experts
from trainer.models.settings import Settings, read_experts, write_experts


class Mixtral(Mistral):
    model_class = "MixtralForCausalLM"
    defaults = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    }
    aliases = {"num_experts": "num_local_experts"}
    mixture_names = "block_sparse_moe", "w1", "w3", "w2"

    def configured(self, given: Architecture, model: ModelConfig, seq_len: int) -> Architecture:
        return with_experts(super().configured(given, model, seq_len), model, self.defaults)

    def read(self, settings: Settings, model: ModelConfig) -> Architecture:
        settings.only("router_jitter_noise", 0.0)
        return replace(super().read(settings, model), **read_experts(settings, "intermediate_size"))

    def write(self, architecture: Architecture, seq_len: int) -> dict[str, Any]:
        own = write_experts(architecture, "intermediate_size")
        own["num_local_experts"] = architecture.experts
        return super().write(architecture, seq_len) | own


FAMILY = Mixtral()
