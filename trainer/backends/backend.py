"""The interface between Stagewise and a kind of model. Importing it imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cache, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from trainer.config.schema import Config, LoraConfig, ModelConfig
from trainer.hub.adapter import PublishedAdapter
from trainer.hub.classifier import is_published
from trainer.models.blocks.residual import is_adapter
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from trainer.backends.writer import StoredModel, Writer
    from trainer.hub.peft import Adapter, AdapterWeights
    from trainer.nn.attention.flash import Heads
    from trainer.nn.state import WeightSource


class Pretrained(Protocol):
    """The published weights of a model."""

    def __call__(self, param: ParamSpec, shard: Shard) -> "Tensor": ...

    def record(self) -> dict[str, Any]:
        """Return the settings and the tensors' names and types, which an export repeats."""


class Backend(ABC):
    """Describes a model, gives its first weights and exports them.

    What it supports is its `BackendSpec`, which a described model has as `model.backend`.
    """

    def __init__(self, model: ModelSpec) -> None:
        self.model = model

    @staticmethod
    @abstractmethod
    def describe(config: Config) -> ModelSpec:
        """Return the model's units. No weights are read."""

    @abstractmethod
    def attention_name(self) -> str | None:
        """Name what computes attention, or return None for Stagewise's fused kernel."""

    def attention_heads(self, config: Config) -> "Heads | None":
        """Return the heads that one rank attends with, if they are known before it runs."""
        return None

    def notices(self, config: Config) -> list[str]:
        """Return what the user is told about the model before training."""
        return list(self.model.notices)

    def versions(self) -> dict[str, str]:
        """Return the versions of further packages on which all hosts must agree."""
        return {}

    def initialize(
        self, config: Config, units: Collection[int]
    ) -> "tuple[dict[int, nn.Module], WeightSource]":
        """Return the modules that the model itself brings for these units, and fresh weights."""
        return {}, self.random_weights(config.train.seed)

    def random_weights(self, seed: int) -> "WeightSource":
        """Return weights that depend on the seed and the parameter's name, never on the layout."""
        from trainer.nn.weights import random_weights

        return random_weights(self.model, seed)

    def first_weights(self, source: ModelConfig, fresh: "WeightSource") -> "WeightSource":
        """An imported model and its adapter bring their own weights. The rest are `fresh`."""
        if not source.pretrained:
            return fresh
        published = self.pretrained(source)
        has_adapter = source.adapter and any(map(is_adapter, self.model.params))
        # A run that resumes asks for none of its weights, and so does not need the adapter's files.
        adapter = cache(partial(self._adapter_weights, str(source.adapter)))

        def first(param: ParamSpec, shard: Shard) -> "Tensor":
            if has_adapter and adapter().holds(param):
                return adapter()(param, shard)
            return (published if is_published(param.name, source) else fresh)(param, shard)

        return first

    def _adapter_weights(self, name: str) -> "AdapterWeights":
        from trainer.hub.peft import AdapterWeights

        return AdapterWeights(PublishedAdapter(name), self.adapter())

    def adapter(self) -> "Adapter":
        """Return what LoRA trains, by its names on the hub. Only a backend with LoRA has one."""
        raise NotImplementedError

    def pretrained(self, source: ModelConfig) -> Pretrained:
        """Open the weights of `model.pretrained`. Only a backend that imports models has them."""
        raise NotImplementedError

    def drawn_record(self, source: ModelConfig) -> dict[str, Any]:
        """Return for `model.config` what `Pretrained.record` returns for an imported model."""
        raise NotImplementedError

    @staticmethod
    def writer(stored: "StoredModel") -> "Writer":
        """Return what exports a stored model. Only a backend with a format on the hub has one."""
        raise NotImplementedError

    def fixed_settings(self, published: dict[str, Any]) -> dict[str, str]:
        """Return the settings of a config.json that a resume compares, beyond the architecture."""
        return {}

    def published_router_weight(self, published: dict[str, Any]) -> float | None:
        """Return the weight that a config.json gives the router's loss."""
        return self.model.router_loss

    def quantized_names(self, lora: LoraConfig) -> set[str]:
        """Return the parameters that a run with these LoRA settings holds in 4 bits."""
        return set()


def backend_class(name: str) -> type[Backend]:
    """Only this backend is imported, since some take seconds."""
    return resolve_name(f"trainer.backends.{name}.backend:{name.title()}Backend")


def backend_of(model: ModelSpec) -> Backend:
    return backend_class(model.backend.name)(model)
