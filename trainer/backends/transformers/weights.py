"""Converts between a model's published tensors and the library's parameters, a group at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from trainer.backends.transformers.dequantize import dequantized
from trainer.backends.transformers.skeleton import (
    cleaned,
    full_settings,
    layers_of,
    skeleton,
    stored_tensors,
)
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.classifier import is_published
from trainer.hub.files import PROCESSORS, config_file, optional_file, read_json, read_settings
from trainer.hub.tensor_files import DTYPES, LazyTensor
from trainer.hub.weights import published_settings, published_tensors
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec

_UNUSED_KEYS = "_keys_to_ignore_on_load_unexpected"
_OLD_BUFFERS = re.compile(r"((attn|attention)\.(masked_)?bias|inv_freq|mask|position_ids)$")


class _Member(NamedTuple):
    published: str
    renamed: str  # its name once the library's renamings, but not its converters, are applied
    pattern: str | None  # the converter's pattern that it matches


class Conversions:
    """Groups the published tensors by the parameters that they become, as the library does.

    Most groups are one tensor under another name. In others, experts are stacked or maps joined.
    """

    def __init__(self, settings: str, tensors: Mapping[str, LazyTensor]) -> None:
        self.module = skeleton(json.loads(settings), "eager")
        self._tensors = tensors
        self.names = {path: name for path, name, _ in stored_tensors(self.module)}
        rules = get_model_conversion_mapping(self.module)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converters = {p: rule for rule in converters for p in rule.source_patterns}
        self._groups: dict[str, list[_Member]] = defaultdict(list)
        self._unmatched: dict[str, str] = {}  # by published name, the path that it would have
        known = self.module.base_model_prefix, self.names
        for key in sorted(tensors, key=loading.dot_natural_key):
            path, pattern = loading.rename_source_key(key, renamings, converters, *known)
            if path not in self.names and key in self.names:
                path = key
                pattern = None
            if path in self.names:
                renamed = loading.rename_source_key(key, renamings, [])[0] if pattern else key
                self._groups[path].append(_Member(key, renamed, pattern))
            else:
                self._unmatched[key] = path
        self.outlines = {group: self.convert(group, _outline) for group in self._groups}

    def strangers(self) -> tuple[list[str], list[str]]:
        """The published tensors that the model has no place for: in its layers, and elsewhere."""
        layers = layers_of(self.module)
        prefix = f"{self.module.base_model_prefix}."
        owner = next(path for path, module in self.module.named_modules() if module is layers)
        starts = tuple(f"{owner.removeprefix(prefix)}.{n}." for n in range(len(layers)))
        models = [m for m in self.module.modules() if hasattr(m, _UNUSED_KEYS)]
        unused = [pattern for model in models for pattern in getattr(model, _UNUSED_KEYS) or ()]
        inside = []
        outside = []
        for key, path in self._unmatched.items():
            if _OLD_BUFFERS.search(key):
                continue
            if not path.removeprefix(prefix).startswith(starts):
                outside.append(key)
            elif not any(re.search(pattern, path) for pattern in unused):
                inside.append(key)
        return inside, outside

    def experts(self, group: str, path: str, own: slice) -> Tensor:
        """A run of a parameter's experts. In the usual forms, the others are not read."""
        members = self._groups[group]
        count = len(self.outlines[group][path])
        if members[0].pattern is None:
            return self._tensors[members[0].published].part(own)
        rule = self._converters[members[0].pattern]
        lists = [[m for m in members if m.pattern == each] for each in rule.source_patterns]
        if all(len(each) == count for each in lists) and all(map(_keeps_experts, rule.operations)):
            return self.convert(group, _values, [m for each in lists for m in each[own]])[path]
        return self.convert(group, _values)[path][own]

    def convert(
        self, group: str, read: Callable[[LazyTensor], Tensor], members: list[_Member] | None = None
    ) -> dict[str, Tensor]:
        """A group's parameters, by their paths."""
        members = members or self._groups[group]
        if members[0].pattern is None:
            return {group: read(self._tensors[members[0].published])}
        converter: Any = deepcopy(self._converters[members[0].pattern])
        for key, _, pattern in members:
            converter.add_tensor(group, key, pattern, partial(read, self._tensors[key]))
        found = converter.convert(group, model=self.module, config=self.module.config)
        return {path: t[0] if isinstance(t, list) else t for path, t in found.items()}

    def revert(self, group: str, params: dict[str, Tensor]) -> dict[str, Tensor]:
        """A group's tensors as they are published, from its parameters."""
        members = self._groups[group]
        if members[0].pattern is None:
            return {member.published: params[group] for member in members}
        self.module._weight_conversions = [self._converters[members[0].pattern]]
        prefix = f"{self.module.base_model_prefix}."
        found = loading.revert_weight_conversion(self.module, params)
        found = {name.removeprefix(prefix): tensor for name, tensor in found.items()}
        return {m.published: found[m.renamed.removeprefix(prefix)] for m in members}

    def is_reversible(self, group: str) -> bool:
        try:
            found = self.revert(group, self.outlines[group])
            return all(tensor.shape == self._tensors[key].shape for key, tensor in found.items())
        except (KeyError, RuntimeError, NotImplementedError, ValueError):
            return False

    def replaced(
        self, names: Collection[str], read: Callable[[str], Tensor]
    ) -> dict[str, LazyTensor]:
        """The published tensors, in which the named parameters have the values that are read.

        What the library holds in fp32 beside bf16 is not rounded, even if it was published so.
        """
        in_bf16 = skeleton(full_settings(self.module), "eager", torch.bfloat16).state_dict()

        def dtype(group: str, key: str) -> str:
            return "F32" if in_bf16[group].dtype == torch.float32 else self._tensors[key].dtype

        @lru_cache(1)
        def reverted(group: str) -> dict[str, Tensor]:
            return self.revert(group, {p: read(self.names[p]) for p in self.outlines[group]})

        def make(group: str, key: str) -> Tensor:
            return reverted(group)[key]

        changed = {
            key: self._tensors[key]._replace(
                dtype=dtype(group, key), make=partial(make, group, key)
            )
            for group, paths in self.outlines.items()
            if any(self.names.get(path) in names for path in paths)
            for key, _, _ in self._groups[group]
        }
        return changed | {key: t for key, t in self._tensors.items() if key not in changed}


def _keeps_experts(operation: Any) -> bool:
    """Whether a step of a conversion stacks the experts, or joins matrices within each."""
    if isinstance(operation, loading.MergeModulelist):
        return operation.dim == 0
    return isinstance(operation, loading.Concatenate) and operation.dim > 0


def _values(tensor: LazyTensor) -> Tensor:
    return tensor.make()


def _outline(tensor: LazyTensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


class LibraryWeights:
    """A WeightSource that opens no file until it is asked for something."""

    def __init__(self, source: ModelConfig, model: ModelSpec) -> None:
        assert model.library
        self._source = source
        self._model = model
        self._settings = model.library.settings
        self._shown = f"model.pretrained={source.pretrained}"

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        tensors = dequantized(published_tensors(self._source), read_json(config_file(self._source)))
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES:
                raise InputError(
                    f"{self._shown} has {name} of type {tensor.dtype}, with no scales that "
                    "Stagewise can read. Use its unquantized weights."
                )
        return tensors

    @cached_property
    def _conversions(self) -> Conversions:
        settings = self._settings
        if self._model.has_score_head:  # the files may be a language model's
            settings = json.dumps(cleaned(read_settings(self._source)))
        try:
            return Conversions(settings, self.tensors)
        except RuntimeError as error:
            raise InputError(
                f"{self._shown} has tensors that do not fit together as its config.json implies: "
                f"{error}. Download or copy it again."
            ) from None

    @cached_property
    def _places(self) -> dict[str, list[tuple[str, str]]]:
        """For each published parameter, its group and its path there. A tied one may have two."""
        conversions = self._conversions
        places = defaultdict(list)
        for group, outlines in conversions.outlines.items():
            for path, outline in outlines.items():
                name = conversions.names.get(path, "")
                places[name].append((group, path))
                if (param := self._model.params.get(name)) and outline.shape != param.shape:
                    raise InputError(
                        f"{self._shown} has {path} of shape {list(outline.shape)}, where its "
                        f"config.json implies {list(param.shape)}."
                    )
        if inside := conversions.strangers()[0]:
            raise InputError(
                f"{self._shown} has {inside[0]}, for which the layers of "
                f"{type(conversions.module).__name__} have no place, so it is another model than "
                "its config.json describes. Use another model, or write it as model=custom."
            )
        built = conversions.module.state_dict(keep_vars=True)
        for name in self._wanted():
            if name not in places and isinstance(built[name], nn.Parameter):
                raise InputError(f"{self._shown} has no tensor {name}, which config.json implies.")
        return places

    def _wanted(self) -> list[str]:
        return [name for name in self._model.params if is_published(name, self._source)]

    def has(self, name: str) -> bool:
        """Whether the files hold this parameter, which the run may not use."""
        return bool(self._places[name])

    def __call__(self, param: ParamSpec, shard: Shard) -> Tensor:
        """The values keep their published type, since a copy in fp32 would double their size."""
        places = self._places[param.name]
        if param.is_expert:
            return self._conversions.experts(*places[0], slice(shard.start, shard.stop))
        copies = (self._conversions.convert(group, _values)[path] for group, path in places)
        if (values := next(copies, None)) is None:  # a buffer that the library rebuilds
            values = self._conversions.module.get_buffer(param.name)
        if not all(torch.equal(values, other) for other in copies):
            raise InputError(
                f"{self._shown} has tie_word_embeddings=true in config.json, but its head is not "
                "its embedding. Set it to false there."
            )
        return values[shard.index(param.shape)]

    def notices(self) -> list[str]:
        """Tell of published tensors that are not loaded, and of buffers that are not published."""
        notices = []
        outside = self._conversions.strangers()[1]
        if outside:
            notices.append(
                f"The library's model does not use {len(outside):,} of the published tensors, such "
                f"as {outside[0]}. They are not trained, and an export holds them unchanged."
            )
        if absent := [name for name in self._wanted() if not self.has(name)]:
            notices.append(
                f"Warning: {self._shown} lacks {len(absent):,} of the model's buffers, such as "
                f"{absent[0]}. They have the library's initial values."
            )
        return notices

    def record(self) -> dict[str, Any]:
        """What an export repeats. A model that could not be exported is refused here."""
        for group in {group for name in self._wanted() for group, _ in self._places[name]}:
            if not self._conversions.is_reversible(group):
                raise InputError(
                    f"{self._shown} stores {group} in a form that transformers cannot write again, "
                    "so the trained model could not be exported. Load it in transformers, save it "
                    "with save_pretrained(FOLDER, save_original_format=False), and import that."
                )
        return record_of(self._source, self.tensors)


def record_of(source: ModelConfig, tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    files = {name: optional_file(source, name) for name in PROCESSORS}
    return published_settings(source) | {
        "dtypes": {name: tensor.dtype for name, tensor in tensors.items()},
        "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        "files": {name: read_json(path) for name, path in files.items() if path},
    }
