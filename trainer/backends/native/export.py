"""Writes a model of a native family."""

from pathlib import Path
from statistics import mode
from typing import Any

from trainer.backends.writer import StoredModel, Writer
from trainer.hub.classifier import AUTO_CLASS, classifier_source
from trainer.hub.exported_config import builtin_source, with_length
from trainer.hub.names import (
    HEAD,
    hub_tensors,
    model_family,
    stacks_experts,
)
from trainer.hub.usage import CAUSAL_LM
from trainer.hub.writing import lazy_tensor, write_model_files
from trainer.models.blocks.score import SCORE, is_score
from trainer.models.native import native_spec
from trainer.models.parameters import NF4_BLOCK
from trainer.nn.state import WeightSource


class NativeWriter(Writer):
    def __init__(self, stored: StoredModel) -> None:
        architecture = stored.architecture
        assert architecture
        seq_len = stored.config.data.seq_len
        has_score_head = any(map(is_score, stored.shapes))
        lora = stored.config.lora
        self.model = native_spec(architecture, lora, seq_len, has_score_head=has_score_head)
        self.vocab = architecture.vocab
        self.model_class = AUTO_CLASS if has_score_head else CAUSAL_LM
        self.source = stored.source or builtin_source(self.model, seq_len)
        if has_score_head:
            self.source = self._as_classifier(self.source)
        longer = with_length(self.source["config"], architecture, seq_len)
        self.trained_source = self.source | {"config": longer}

    def _as_classifier(self, source: dict[str, Any]) -> dict[str, Any]:
        """Every tensor gets its full name: without the prefix, the files would be a body alone."""
        published = source["dtypes"]
        usual = mode(published.values())
        names = hub_tensors(self.model, stacked=stacks_experts(published))
        dtypes = {name: published.get(name, usual) for name in names}
        return classifier_source(source, model_family(self.model).classifier_class, dtypes)

    def write_model(self, folder: Path, source: dict[str, Any], weights: WeightSource) -> None:
        dtypes = source["dtypes"]
        tensors = hub_tensors(self.model, stacked=stacks_experts(dtypes))
        # A source may leave the prefix out, and may hold a tied embedding under the head's name.
        prefix = model_family(self.model).body_prefix
        spelled = {HEAD: next(iter(tensors.values())), **tensors}
        spelled |= {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        entries = {name: lazy_tensor(spelled[name], weights, dtypes[name]) for name in dtypes}
        write_model_files(folder, source, entries)

    def unrounded_modules(self, rounded: set[str]) -> tuple[str, ...] | None:
        """bitsandbytes rounds no experts, and takes GPT-2's q, k and v as one tensor."""
        params = [self.model.params[name] for name in rounded]
        if any(param.is_expert or param.numel % NF4_BLOCK for param in params):
            return None
        head = SCORE if self.model.has_score_head else HEAD
        return (head.removesuffix(".weight"),)
