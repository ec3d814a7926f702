"""Writes a model that the library computed, in the form in which it was published."""

import json
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer import console
from trainer.backends.transformers.skeleton import class_names, cleaned, respelled
from trainer.backends.transformers.weights import Conversions, LibraryWeights
from trainer.config.schema import LoraConfig, ModelConfig
from trainer.errors import InputError
from trainer.hub.exported_config import is_quantized, peft_settings
from trainer.hub.names import PEFT_PREFIX
from trainer.hub.tensor_files import LazyTensor
from trainer.hub.usage import CAUSAL_LM
from trainer.hub.writing import StackAdapter, with_stack_adapters, write_model_files, write_settings
from trainer.models.blocks.library import LibraryBlock, LibraryModel
from trainer.models.blocks.residual import is_adapter
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn.state import WeightSource


class LibraryExport:
    """`source` is what `LibraryWeights.record` gave, and `origin` names the published model.

    That is opened only for the tensors that training has not changed, such as a vision tower's.
    """

    def __init__(
        self,
        source: dict[str, Any],
        origin: ModelConfig,
        shapes: dict[str, list[int]],
        trained: Collection[str],
    ) -> None:
        self._settings = cleaned(source["config"])
        library = LibraryModel(json.dumps(self._settings))
        params = (
            ParamSpec(name, (*shape,), trainable=name in trained) for name, shape in shapes.items()
        )
        unit = UnitSpec("model", LibraryBlock("layer", library), tuple(params))
        self.model = ModelSpec("hf", (unit,), 0, None, library=library)
        self._origin = origin
        self._published = LibraryWeights(origin, self.model)
        self._tensors = {
            name: LazyTensor(dtype, (*source["shapes"][name],), partial(self._unchanged, name))
            for name, dtype in source["dtypes"].items()
        }
        self._conversions = Conversions(library.settings, self._tensors)
        self.vocab = len(self._conversions.module.get_input_embeddings().weight)
        own = type(self._conversions.module).__name__
        self.model_class = CAUSAL_LM if class_names(source["config"])[1] == own else own

    def unrounded_modules(self, rounded: set[str]) -> tuple[str, ...] | None:
        """What bitsandbytes must skip to round just these parameters, or None if it cannot.

        It rounds no experts and no subclass of a linear map, and transposes a Conv1D first.
        """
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
            settings = _without_quantization(settings)
            console.say("The published model was quantized. The export is not.")
        lora = any(map(is_adapter, params))
        names = {name for name, param in params.items() if lora or param.trainable}

        def read(name: str) -> Tensor:
            return weights(params[name], params[name].shard())

        tensors = self._conversions.replaced(names, read)
        for name, dtype in source["dtypes"].items():
            if dtype == "F32":  # it may have been widened
                tensors[name] = tensors[name]._replace(dtype=dtype)
        write_model_files(folder, source | {"config": settings}, tensors)
        for name, content in source["files"].items():
            write_settings(folder / Path(name).name, content)

    def adapter(
        self, lora: LoraConfig, base: str, revision: str | None, weights: WeightSource
    ) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
        """The settings and the tensors of a PEFT adapter."""
        module = self._conversions.module
        params = self.model.params

        def lazy(name: str, transposed: bool = False) -> LazyTensor:
            def make() -> Tensor:
                values = weights(params[name], params[name].shard())
                return values.mT if transposed else values

            shape = params[name].shape
            return LazyTensor("F32", (*shape[:-2], *shape[-2:][:: -1 if transposed else 1]), make)

        stacks = {}
        for path, _ in module.named_parameters():
            if f"{path}.lora_a" in params:
                flipped = module.get_submodule(path.rpartition(".")[0]).is_transposed
                matrices = (lazy(f"{path}.lora_{m}", flipped) for m in ("ba" if flipped else "ab"))
                stacks[path] = StackAdapter(*matrices)
        adapted = (name.removesuffix(".lora_a") for name in params if name.endswith(".lora_a"))
        targets = [path for path in adapted if path not in stacks]
        tensors = {}
        transposed = False
        for target in targets:
            transposed = not isinstance(module.get_submodule(target), nn.Linear)
            for ours, theirs in zip("ab", "BA" if transposed else "AB", strict=True):
                tensors[f"{target}.lora_{theirs}.weight"] = lazy(
                    f"{target}.lora_{ours}", transposed
                )
        ends = module.get_input_embeddings(), module.get_output_embeddings()
        paths = [f"{path}.weight" for path, each in module.named_modules() if each in ends]
        names = {path: self._conversions.names[path] for path in paths}
        tables = {path: lazy(name) for path, name in names.items() if params[name].trainable}
        tied = len(set(names.values())) == 1
        settings = peft_settings(lora, base, revision, targets, transposed, list(tables), tied)
        if self.model_class != CAUSAL_LM:
            # For CAUSAL_LM, peft would load a class in which the modules have other names.
            mapping = {"base_model_class": self.model_class, "parent_library": module.__module__}
            settings |= {"task_type": None, "auto_mapping": mapping}
        named = {PEFT_PREFIX + name: tensor for name, tensor in (tensors | tables).items()}
        return with_stack_adapters(settings, named, stacks)


def _prefixes(path: str) -> Iterator[str]:
    """The paths of a module's owners from the outermost on, and its own."""
    return accumulate(path.split("."), "{}.{}".format)


def _without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }
