"""The backend of the native families. Describing a model imports no torch."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainer.backends.backend import Backend, Pretrained
from trainer.config.length import stated_length
from trainer.config.schema import Config, LoraConfig, ModelConfig
from trainer.hub.config import dropout_notice, length_notice, pretrained_architecture
from trainer.hub.exported_config import drawn_source, states_bf16
from trainer.hub.files import source_name
from trainer.hub.names import adapter_tensors, hub_tensors, model_family, token_tables
from trainer.losses.registry import loss_of
from trainer.models.family import configured_architecture
from trainer.models.native import native_spec
from trainer.models.units import ModelSpec

if TYPE_CHECKING:
    from trainer.backends.writer import StoredModel, Writer
    from trainer.hub.peft import Adapter
    from trainer.nn.attention.flash import Heads


class NativeBackend(Backend):
    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model)
        assert model.architecture
        self._architecture = model.architecture

    @staticmethod
    def describe(config: Config) -> ModelSpec:
        key, length = stated_length(config.data)
        if source_name(config.model):
            architecture = pretrained_architecture(config.model)
        else:
            architecture = configured_architecture(config.model, length)
        has_score_head = loss_of(config.loss).head == "score"
        return native_spec(architecture, config.lora, length, key, has_score_head)

    def attention_name(self) -> str | None:
        is_fused = self._architecture.attention == "fused"
        return None if is_fused else "plain products (model.attention=unfused)"

    def attention_heads(self, config: Config) -> "Heads":
        from trainer.data import peeking
        from trainer.data.limits import document_limit
        from trainer.nn.attention.flash import Heads

        architecture = self._architecture
        window = architecture.sliding_window
        longest: float = config.data.seq_len
        if window and window >= longest and peeking.has_examples(config):
            longest = document_limit(config) or math.inf
        shards = (config.mesh.tp or 1) * (config.mesh.cp or 1)
        return Heads(
            queries=architecture.heads // shards,
            keys=max(1, architecture.kv_heads // shards),
            size=architecture.head_dim,
            windowed=window is not None and window < longest,
        )

    def notices(self, config: Config) -> list[str]:
        if not source_name(config.model):
            return []
        key, length = stated_length(config.data)
        notices = (
            f"model.backend=native: the model is Stagewise's own {self._architecture.family}.",
            dropout_notice(config.model),
            length_notice(config.model, length, key),
            *self.model.notices,
        )
        return [notice for notice in notices if notice]

    def pretrained(self, source: ModelConfig) -> Pretrained:
        from trainer.backends.native.weights import PretrainedWeights

        return PretrainedWeights(source, self.model)

    def adapter(self) -> "Adapter":
        from trainer.hub.peft import Adapter

        return Adapter(
            matrices=adapter_tensors(self.model),
            tables=token_tables(self.model),
            transposed=model_family(self.model).transposed,
            # PEFT would take a short name, such as down_proj, for the experts' projection too.
            has_short_names=not self.model.experts,
        )

    def drawn_record(self, source: ModelConfig) -> dict[str, Any]:
        from trainer.hub.weights import published_settings

        published = published_settings(source)
        published["config"]["architectures"] = [model_family(self.model).model_class]
        dtype = "BF16" if states_bf16(published["config"]) else "F32"
        return drawn_source(published, dict.fromkeys(hub_tensors(self.model), dtype))

    @staticmethod
    def writer(stored: "StoredModel") -> "Writer":
        from trainer.backends.native.export import NativeWriter

        return NativeWriter(stored)

    def quantized_names(self, lora: LoraConfig) -> set[str]:
        lora = replace(lora, targets=None)  # they may not suit this model, and change no rounding
        params = native_spec(self._architecture, lora, seq_len=1).params
        return {name for name, param in params.items() if param.quantized}
