"""The random weights of `model.config`, drawn one tensor at a time by the library's initializer."""

import json
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.core_model_loading import revert_weight_conversion

from trainer.backends.transformers.mixtures import mixtures_in
from trainer.backends.transformers.skeleton import (
    config_of,
    layers_of,
    model_class,
    skeleton,
    stored_tensors,
)
from trainer.backends.transformers.weights import Conversions
from trainer.errors import InputError
from trainer.hub.tensor_files import DTYPES, LazyTensor
from trainer.models.parameters import ParamSpec, Shard
from trainer.nn.batch import seed_of

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class InitialWeights:
    """A WeightSource whose values depend only on the seed and the parameter's name.

    Each expert has a seed of its own, so that a rank draws only those that it holds.
    """

    def __init__(self, settings: str, seed: int) -> None:
        self._settings = settings
        self._seed = seed

    @cached_property
    def _model(self) -> Any:
        return skeleton(json.loads(self._settings), "eager")

    @cached_property
    def _stacks(self) -> set[Tensor]:
        layers = mixtures_in(self._model, layers_of(self._model))
        return {getattr(m.experts, name) for layer in layers for m in layer for name in m.stacks}

    @cached_property
    def _constructed(self) -> Any:
        """A model whose vectors have values, for those that only a constructor sets."""

        def without_matrices(module: nn.Module, name: str, param: Any) -> Any:
            is_matrix = param.squeeze().dim() > 1 and not param.is_meta
            return nn.Parameter(param.to("meta"), param.requires_grad) if is_matrix else None

        settings = json.loads(self._settings)
        hook = register_module_parameter_registration_hook(without_matrices)
        with hook, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(self._seed))
            return model_class(settings)._from_config(config_of(settings), dtype=torch.float32)

    def __call__(self, param: ParamSpec, shard: Shard) -> Tensor:
        if self._model.get_parameter_or_buffer(param.name) not in self._stacks:
            return self._draw(param.name, param.shape, param.name)[shard.index(param.shape)]
        values = torch.empty(shard.shape(param.shape))
        for row, expert in zip(values, range(shard.start, shard.stop), strict=True):
            row.copy_(self._draw(param.name, (1, *row.shape), f"{param.name}.{expert}")[0])
        return values

    def _draw(self, name: str, shape: tuple[int, ...], key: str) -> Tensor:
        """Only this tensor has memory. Any of its owners may set it, and the outermost wins."""
        model = self._model
        *path, leaf = model.all_tied_weights_keys.get(name, name).split(".")
        owners = list(accumulate(path, nn.Module.get_submodule, initial=model))
        before = getattr(owners[-1], leaf)
        values = torch.zeros(shape, dtype=before.dtype)
        if isinstance(before, nn.Parameter):
            values = nn.Parameter(values.fill_(torch.nan), requires_grad=False)
        for owner in owners:
            owner._is_hf_initialized = False
        setattr(owners[-1], leaf, values)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed_of(self._seed, key))
                model.initialize_weights()
            values = getattr(owners[-1], leaf).detach()
        except NotImplementedError:  # it copies from another tensor, which has no memory here
            values = torch.tensor(torch.nan)
        finally:
            setattr(owners[-1], leaf, before)
        if values.isnan().any():
            values = self._constructed.get_parameter(name).detach()
        if values.is_meta:
            raise InputError(
                f"model.config cannot start {type(model).__name__}, because its initializer in "
                f"transformers does not set {name}. Build the model in transformers, save it with "
                "save_pretrained, and give that folder as model.pretrained."
            )
        return values


def saved_tensors(settings: str, dtype: torch.dtype) -> dict[str, LazyTensor]:
    """The names, types and shapes that `save_pretrained` gives a new model. None has values.

    Where the library cannot read its own form back, they are those of the model in memory.
    """
    model = skeleton(json.loads(settings), "eager", dtype)
    tied = model.all_tied_weights_keys
    own = {tied.get(name, name): t.detach().to("meta") for _, name, t in stored_tensors(model)}
    saved = _outlined(revert_weight_conversion(model, dict(own)))
    conversions = Conversions(settings, saved)
    found = {
        conversions.names.get(path): outline.shape
        for outlines in conversions.outlines.values()
        for path, outline in outlines.items()
    }
    is_whole = found == {conversions.names[path]: tensor.shape for path, tensor in own.items()}
    is_reversible = all(map(conversions.is_reversible, conversions.outlines))
    return saved if is_whole and is_reversible else _outlined(own)


def _outlined(tensors: dict[str, Tensor]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(_TYPE_NAMES[tensor.dtype], (*tensor.shape,), tensor.detach)
        for name, tensor in tensors.items()
    }
