"""Shards of a native family's weights, read straight from the published safetensors files."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.classifier import is_published
from trainer.hub.names import HEAD, hub_tensors, model_family, stacks_experts
from trainer.hub.tensor_files import FLOATS, LazyTensor
from trainer.hub.weights import published_settings, published_tensors
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

_EMBEDDING = "embedding.weight"


class _Location(NamedTuple):
    tensor: str
    first_row: int = 0
    transposed: bool = False
    expert: int | None = None  # set where the tensor is a part of one expert's matrix


class PretrainedWeights:
    """A WeightSource that opens no file until it is asked for something."""

    def __init__(self, source: ModelConfig, model: ModelSpec) -> None:
        self._source = source
        self._model = model
        self._shown = f"model.pretrained={source.pretrained}"

    @cached_property
    def _headers(self) -> dict[str, LazyTensor]:
        return published_tensors(self._source)

    @cached_property
    def _locations(self) -> dict[str, list[_Location]]:
        architecture = self._model.architecture
        assert architecture
        locations = defaultdict(list)
        for name, wanted in hub_tensors(self._model, stacked=stacks_experts(self._headers)).items():
            if not is_published(name, self._source):
                continue
            spellings = [name, name.removeprefix(model_family(self._model).body_prefix)]
            if architecture.tie_embeddings and wanted.params[0].name == _EMBEDDING:
                spellings.append(HEAD)
            found = next((s for s in spellings if s in self._headers), None)
            if not found:
                raise InputError(f"{self._shown} has no tensor {name}, which config.json implies.")
            self._check(found, wanted.shape)
            row = 0
            for param in wanted.params:
                locations[param.name].append(
                    _Location(found, row, wanted.transposed, wanted.expert)
                )
                row += param.shape[0]
        return dict(locations)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        header = self._headers[name]
        if header.shape != shape:
            raise InputError(
                f"{self._shown} has {name} of shape {list(header.shape)}, where its config.json "
                f"implies {list(shape)}."
            )
        if header.dtype not in FLOATS:
            raise InputError(
                f"{self._shown} has {name} of type {header.dtype}. Use its unquantized weights."
            )

    @property
    def _has_tied_copy(self) -> bool:
        assert self._model.architecture
        tied = self._model.architecture.tie_embeddings
        return tied and HEAD in self._headers and self._locations[_EMBEDDING][0].tensor != HEAD

    def _read(self, location: _Location, param: ParamSpec, shard: Shard) -> Tensor:
        rows, *others = shard.index(param.shape)
        start, stop, _ = rows.indices(param.shape[0])
        index = (slice(location.first_row + start, location.first_row + stop), *others)
        mapped = self._headers[location.tensor].make()
        part = (mapped.T if location.transposed else mapped)[index]
        return torch.empty(part.shape, dtype=torch.float32).copy_(part)

    def _read_experts(self, param: ParamSpec, shard: Shard) -> Tensor:
        """Stack the shard's experts. The tensors of the others are not opened."""
        values = torch.empty(shard.shape(param.shape))
        row = 0
        for location in self._locations[param.name]:
            if location.expert in range(shard.start, shard.stop):
                part = self._headers[location.tensor].make()
                values.flatten(0, 1)[row : row + len(part)] = part
                row += len(part)
        return values

    def __call__(self, param: ParamSpec, shard: Shard) -> Tensor:
        location = self._locations[param.name][0]
        if location.expert is not None:
            return self._read_experts(param, shard)
        values = self._read(location, param, shard)
        if param.name == _EMBEDDING and self._has_tied_copy:
            self._check(HEAD, param.shape)
            if not torch.equal(values, self._read(_Location(HEAD), param, shard)):
                raise InputError(
                    f"{self._shown} has tie_word_embeddings=true in config.json, but its {HEAD} "
                    "is not its embedding. Set it to false there."
                )
        return values

    def record(self) -> dict[str, Any]:
        """Return the settings and the tensors' names and types, which an export repeats."""
        names = [each.tensor for locations in self._locations.values() for each in locations]
        names += [HEAD] * self._has_tied_copy
        dtypes = {name: self._headers[name].dtype for name in names}
        return published_settings(self._source) | {"dtypes": dtypes}
