"""Writes a model that the library computed, in the form in which it was published."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import mode
from typing import Any

from torch import Tensor, nn

from trainer import console
from trainer.backends.transformers.initial import InitialWeights, saved_tensors
from trainer.backends.transformers.skeleton import class_names, classifier_name, cleaned, respelled
from trainer.backends.transformers.weights import Conversions, LibraryWeights
from trainer.backends.writer import StoredModel, Writer
from trainer.errors import InputError
from trainer.hub.classifier import AUTO_CLASS, classifier_settings, classifier_source
from trainer.hub.exported_config import is_quantized
from trainer.hub.files import without_quantization
from trainer.hub.names import HubTensor
from trainer.hub.peft import Adapter
from trainer.hub.tensor_files import FLOATS, LazyTensor
from trainer.hub.usage import CAUSAL_LM
from trainer.hub.writing import write_model_files, write_settings
from trainer.models.blocks.library import LibraryBlock, LibraryModel
from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import is_score
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn.linear import lora_names
from trainer.nn.state import WeightSource


class LibraryWriter(Writer):
    """Opens the published model only for tensors that are not trained, such as a vision tower's."""

    def __init__(self, stored: StoredModel) -> None:
        has_score_head = any(map(is_score, stored.shapes))
        source = _as_classifier(stored.source) if has_score_head else stored.source
        self.source = self.trained_source = source
        library = LibraryModel(json.dumps(cleaned(source["config"])))
        params = (
            ParamSpec(name, tuple(shape), trainable=name in stored.trained)
            for name, shape in stored.shapes.items()
        )
        unit = UnitSpec("model", LibraryBlock("layer", library), tuple(params))
        self.model = ModelSpec("transformers", (unit,), 0, None, library=library)
        self._origin = stored.config.model
        self._published = LibraryWeights(self._origin, self.model)
        self._initial = InitialWeights(library.settings, stored.config.train.seed)
        self._tensors = {
            name: LazyTensor(dtype, (*source["shapes"][name],), partial(self._unchanged, name))
            for name, dtype in source["dtypes"].items()
        }
        self._conversions = Conversions(library.settings, self._tensors)
        self.vocab = len(self._conversions.module.get_input_embeddings().weight)
        own = type(self._conversions.module).__name__
        self.model_class = CAUSAL_LM if class_names(source["config"])[1] == own else own
        if has_score_head:
            self.model_class = AUTO_CLASS

    def unrounded_modules(self, rounded: set[str]) -> tuple[str, ...] | None:
        """bitsandbytes rounds no experts and no subclass of nn.Linear, and transposes a Conv1D."""
        modules = self._conversions.module.named_modules()
        linear = [path for path, module in modules if type(module) is nn.Linear]
        if not rounded <= {f"{path}.weight" for path in linear}:
            return None
        owners = {owner for name in rounded for owner in _prefixes(name)}
        others = (path for path in linear if path not in owners)
        outermost = (next(p for p in _prefixes(path) if p not in owners) for path in others)
        return tuple(dict.fromkeys(outermost))

    def _unchanged(self, name: str) -> Tensor:
        try:
            tensor = self._published.tensors.get(name)
            if tensor is None or tensor.shape != self._tensors[name].shape:
                raise InputError("It no longer has that tensor.")
        except InputError as error:
            raise InputError(
                f"The export takes {name}, which is not trained, from {self._origin.pretrained}. "
                f"{error} Put the original model back there."
            ) from None
        return tensor.make()

    def write_model(self, folder: Path, source: dict[str, Any], weights: WeightSource) -> None:
        settings = dict(respelled(source["config"]))
        params = self.model.params
        settings.pop("auto_map", None)  # the export holds no code
        if is_quantized(settings):
            settings = without_quantization(settings)
            console.say("The published model was quantized. The export is not.")
        lora = any(map(is_adapter, params))
        names = {name for name, param in params.items() if lora or param.trainable}
        built = self._conversions.module.state_dict()
        if self._origin.config or self.model.has_score_head:  # no file has this model's tensors
            names = set(built)
            settings["architectures"] = [type(self._conversions.module).__name__]

        def read(name: str) -> Tensor:
            if name in params:
                return weights(params[name], params[name].shard())
            unused = ParamSpec(name, tuple(built[name].shape))
            is_in_files = self._origin.pretrained and self._published.has(name)
            return (self._published if is_in_files else self._initial)(unused, unused.shard())

        tensors = self._conversions.replaced(names, read)
        for name, dtype in source["dtypes"].items():
            if dtype == "F32":  # it may have been widened
                tensors[name] = tensors[name]._replace(dtype=dtype)
        write_model_files(folder, source | {"config": settings}, tensors)
        for name, content in source["files"].items():
            write_settings(folder / Path(name).name, content)


def library_adapter(module: Any, model: ModelSpec) -> Adapter:
    """What LoRA trains in a model whose skeleton is `module`."""
    params = model.params
    names = {param: path for path, param in module.named_parameters()}
    stacks = {
        path: module.get_submodule(path.rpartition(".")[0]).is_transposed
        for path in names.values()
        if f"{path}.lora_a" in params
    }
    paths = (name.removesuffix(".lora_a") for name in params if name.endswith(".lora_a"))
    maps = {
        path: not isinstance(module.get_submodule(path), nn.Linear)
        for path in paths
        if path not in stacks
    }
    matrices = {}
    for path, transposed in (maps | stacks).items():
        first, second = (params[name] for name in lora_names(path, transposed))
        matrices[path] = HubTensor((first,), transposed), HubTensor((second,), transposed)
    head = module.score if model.has_score_head else module.get_output_embeddings()
    ends = module.get_input_embeddings(), head
    tables = {
        f"{path}.weight": params[names[each.weight]]
        for path, each in module.named_modules()
        if each in ends
    }
    return Adapter(matrices, tables, any(maps.values()), library=module.__module__)


def _as_classifier(source: dict[str, Any]) -> dict[str, Any]:
    """The classifier has the tensors that `save_pretrained` would give it, in the source's type."""
    settings = cleaned(source["config"])
    name = str(classifier_name(settings))
    dtype = FLOATS[mode(each for each in source["dtypes"].values() if each in FLOATS)]
    tensors = saved_tensors(json.dumps(classifier_settings(settings, name)), dtype)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
    return classifier_source(source, name, dtypes) | {"shapes": shapes}


def _prefixes(path: str) -> Iterator[str]:
    """The paths of a module's owners from the outermost on, and its own."""
    return accumulate(path.split("."), "{}.{}".format)
