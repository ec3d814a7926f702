"""The backend of the models that `transformers` computes."""

import importlib.metadata
import json
import re
from collections.abc import Iterator

from trainer.backends.backend import Backend
from trainer.backends.transformers.describe import library_spec, published_router_weight
from trainer.backends.transformers.export import LibraryWriter
from trainer.backends.transformers.skeleton import Json, skeleton
from trainer.backends.transformers.structure import quantized_names
from trainer.backends.transformers.weights import LibraryWeights
from trainer.config.schema import Config, LoraConfig, ModelConfig
from trainer.models.units import ModelSpec

_FREE_SETTINGS = re.compile("dropout|pdrop|_token_id|use_cache|dtype|_name_or_path|_version")


class TransformersBackend(Backend):
    writer = staticmethod(LibraryWriter)
    describe = staticmethod(library_spec)
    published_router_weight = staticmethod(published_router_weight)

    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model)
        assert model.library
        self._library = model.library

    def attention_name(self) -> str | None:
        name = self._library.attention
        return f"{name} attention in transformers" if name in ("sdpa", "eager") else None

    def notices(self, config: Config) -> list[str]:
        return [*self.model.notices, *self.pretrained(config.model).notices()]

    def versions(self) -> dict[str, str]:
        return {"the version of transformers": importlib.metadata.version("transformers")}

    def pretrained(self, source: ModelConfig) -> LibraryWeights:
        return LibraryWeights(source, self.model)

    def fixed_settings(self, published: Json) -> dict[str, str]:
        return dict(_fixed_settings(published))

    def quantized_names(self, lora: LoraConfig) -> set[str]:
        if lora.quantize == "none":
            return set()
        return quantized_names(skeleton(json.loads(self._library.settings), "eager"))


def _fixed_settings(tree: Json, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _fixed_settings(value, f"{prefix}{key}.")
        elif not _FREE_SETTINGS.search(key):
            yield prefix + key, json.dumps(value)
