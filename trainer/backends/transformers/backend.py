"""The backend of the models that `transformers` computes."""

import importlib.metadata
import json
import re
from collections.abc import Iterator

import torch

from trainer.backends.backend import Backend
from trainer.backends.transformers.cache import cached_spec
from trainer.backends.transformers.describe import published_router_weight
from trainer.backends.transformers.export import LibraryWriter, library_adapter
from trainer.backends.transformers.initial import InitialWeights, saved_tensors
from trainer.backends.transformers.skeleton import Json, skeleton
from trainer.backends.transformers.structure import quantized_names
from trainer.backends.transformers.weights import LibraryWeights, record_of
from trainer.config.schema import Config, LoraConfig, ModelConfig
from trainer.hub.exported_config import drawn_source, states_bf16
from trainer.hub.files import read_settings
from trainer.hub.peft import Adapter
from trainer.models.blocks.residual import is_adapter
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource

_FREE_SETTINGS = re.compile("dropout|pdrop|_token_id|use_cache|dtype|_name_or_path|_version")


class TransformersBackend(Backend):
    writer = staticmethod(LibraryWriter)
    describe = staticmethod(cached_spec)
    published_router_weight = staticmethod(published_router_weight)

    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model)
        assert model.library
        self._library = model.library

    def attention_name(self) -> str | None:
        name = self._library.attention
        return f"{name} attention in transformers" if name in ("sdpa", "eager") else None

    def notices(self, config: Config) -> list[str]:
        of_files = self.pretrained(config.model).notices() if config.model.pretrained else []
        return [*self.model.notices, *of_files]

    def versions(self) -> dict[str, str]:
        return {"the version of transformers": importlib.metadata.version("transformers")}

    def pretrained(self, source: ModelConfig) -> LibraryWeights:
        return LibraryWeights(source, self.model)

    def adapter(self) -> Adapter:
        return library_adapter(skeleton(json.loads(self._library.settings), "eager"), self.model)

    def random_weights(self, seed: int) -> WeightSource:
        plain = super().random_weights(seed)
        if not self.model.from_config:
            return plain
        own = InitialWeights(self._library.settings, seed)
        return lambda param, shard: (plain if is_adapter(param.name) else own)(param, shard)

    def drawn_record(self, source: ModelConfig) -> Json:
        dtype = torch.bfloat16 if states_bf16(read_settings(source)) else torch.float32
        record = record_of(source, saved_tensors(self._library.settings, dtype))
        return drawn_source(record, record["dtypes"])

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
