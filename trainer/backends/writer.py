"""The interface through which a backend exports a stored model."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.schema import Config
from trainer.models.architecture import Architecture
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource


class StoredModel(NamedTuple):
    """What a checkpoint says of its model."""

    config: Config
    source: dict[str, Any]  # what `Pretrained.record` gave, if the model was imported
    shapes: dict[str, list[int]]
    trained: Collection[str]
    architecture: Architecture | None = None


class Writer(ABC):
    """Gives a model's parameters the names and forms that they have on the hub."""

    model: ModelSpec
    vocab: int
    model_class: str  # the class of transformers that loads the export
    source: dict[str, Any]  # the settings and the tensors' names and types, before training
    trained_source: dict[str, Any]  # the same, with the length that was trained

    @abstractmethod
    def write_model(self, folder: Path, source: dict[str, Any], weights: WeightSource) -> None:
        """Write a whole model, with the settings and the types of `source`."""

    @abstractmethod
    def unrounded_modules(self, rounded: set[str]) -> tuple[str, ...] | None:
        """Return what bitsandbytes must skip to round just these parameters, if it can."""
