"""Exports a model whole, with its adapters merged, or as an adapter with the right base."""

import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from trainer import console
from trainer.backends.backend import backend_class, backend_of
from trainer.backends.writer import StoredModel, Writer
from trainer.checkpoint import base as frozen
from trainer.checkpoint.adapters import with_stored_targets
from trainer.checkpoint.architecture import read_architecture
from trainer.checkpoint.kept_base import located_base
from trainer.checkpoint.manifest import Base, Checkpoint, Manifest, open_checkpoint, verify_files
from trainer.checkpoint.rounding import with_rounding
from trainer.checkpoint.tensors import read_shard
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.export.tokenizer import ExportedTokenizer
from trainer.hub.adapter import is_beside_its_base
from trainer.hub.classifier import pad_token_of, with_pad_token
from trainer.hub.exported_config import as_trained, generation_settings, in_fp32, is_quantized
from trainer.hub.files import GENERATION
from trainer.hub.peft import write_adapter
from trainer.hub.usage import Usage, serving_obstacles
from trainer.hub.writing import write_settings
from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import is_score
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource

_BASE = "base"
_NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def open_sound(path: Path) -> Checkpoint:
    stored = open_checkpoint(path)
    count = len(stored.manifest.files)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as readers:
        list(readers.map(partial(verify_files, stored, workers=count), range(count)))
    return stored


class ModelExport:
    """Each way of writing returns what the folder holds, and how that is loaded."""

    def __init__(
        self, stored: Checkpoint, config: Config, tokenizer: ExportedTokenizer, out: Path
    ) -> None:
        self._stored = stored
        self._config = config
        self._tokenizer = tokenizer
        self._writer = writer = _writer(stored.manifest, config)
        self._source = writer.source
        self._trained = _as_trained(writer, tokenizer)
        self._model = replace(writer.model, from_config=bool(config.model.config))
        self._rounded = backend_of(self._model).quantized_names(config.lora)
        self._usage = Usage(
            folder=str(out),
            model_class=self._writer.model_class,
            precision=config.train.precision,
            has_tokenizer=tokenizer.has_files,
        )

    def write_whole(self, draft: Path) -> tuple[str, Usage]:
        stored = self._stored
        own = partial(read_shard, stored)
        base = _checked_base(stored, self._model) if stored.manifest.base else None

        def weights(param: ParamSpec, shard: Shard) -> Tensor:
            return (base if base and not stored.holds(param) else own)(param, shard)

        self._write_model(draft, weights, stored.holds)
        if base:  # what it has copied from the source must be what training used
            _read_frozen(self._model, base)
        return "a Hugging Face model", self._usage

    def write_merged(self, draft: Path) -> tuple[str, Usage]:
        weights = frozen.merged_weights(self._stored, self._model, self._trained_base())
        self._write_model(draft, weights)
        return "a Hugging Face model with the adapters merged", self._usage

    def write_adapter(self, draft: Path) -> tuple[str, Usage]:
        base = self._stored.manifest.base
        assert base
        reason = self._why_own_base(base)
        usage = self._write_base(draft, reason) if reason else self._with_published_base(base)
        if (generation := generation_settings(self._trained)) != generation_settings(self._source):
            write_settings(draft / GENERATION, generation)
        own = partial(read_shard, self._stored)
        adapter = backend_of(self._model).adapter()
        settings = write_adapter(draft, adapter, own, self._config.lora, usage)
        usage = replace(usage, obstacles=serving_obstacles(settings, usage))
        return f"a PEFT adapter for {usage.base}", usage

    def _write_model(
        self, folder: Path, weights: WeightSource, has: Callable[[ParamSpec], bool] = bool
    ) -> None:
        """Keep the source's types, unless they would round what a run in fp32 has evaluated.

        `has` tells which parameters `weights` gives.
        """
        source = self._trained
        dtype = _NARROW_TYPES.get(mode(source["dtypes"].values()))
        if dtype and self._config.train.precision == "fp32":
            params = (p for p in self._model.params.values() if has(p) and not is_adapter(p.name))
            tensors = (weights(param, param.shard()).float() for param in params)
            if not all(tensor.equal(tensor.to(dtype).float()) for tensor in tensors):
                console.say("The run was in fp32, and so is the export: 16 bits would round it.")
                source = in_fp32(source)
        self._writer.write_model(folder, source, weights)

    def _trained_base(self) -> WeightSource:
        return with_rounding(_checked_base(self._stored, self._model), self._rounded)

    def _why_own_base(self, base: Base) -> str | None:
        """peft and transformers take all settings from the base, which is not ours to edit."""
        if base.checkpoints or not base.pretrained:
            return "it is no Hugging Face model yet"
        if is_beside_its_base(self._config.model):
            return f"{base.pretrained} also holds the first adapter, which transformers would apply"
        if self._rounded and not self._is_rounded_alike():
            return f"bitsandbytes would not round {base.pretrained} to 4 bits as the run did"
        if is_quantized(self._source["config"]):
            return f"the run computed with the dequantized weights of {base.pretrained}"
        if generation_settings(self._trained) != generation_settings(self._source):
            return f"{base.pretrained} does not stop at the token that ends this run's answers"
        if self._scores_another_token():
            return f"{base.pretrained} has another pad token, and so would score another token"
        return None

    def _scores_another_token(self) -> bool:
        """A base without a pad token refuses batches, and scores the very last token of a text."""
        published = pad_token_of(self._source)
        own = pad_token_of(self._trained)
        if published == own:
            return False
        return published is not None or own in self._tokenizer.stop_tokens

    def _is_rounded_alike(self) -> bool:
        """Training rounds the published values, and transformers casts them to its type first."""
        is_published_in_bf16 = mode(self._source["dtypes"].values()) == "BF16"
        keeps_values = self._config.train.precision == "fp32" or is_published_in_bf16
        return keeps_values and self._writer.unrounded_modules(self._rounded) is not None

    def _write_base(self, draft: Path, reason: str) -> Usage:
        place = Path(self._usage.folder, _BASE)
        console.say(f"The adapter's base is written to {place}, because {reason}.")
        (draft / _BASE).mkdir()
        trained_base = self._trained_base()

        def weights(param: ParamSpec, shard: Shard) -> Tensor:
            if is_score(param.name):  # the adapter holds it
                return torch.zeros(param.shape)
            return trained_base(param, shard)

        self._write_model(draft / _BASE, weights)
        self._tokenizer.write(draft / _BASE)
        return replace(self._usage, base=str(place), has_own_base=True)

    def _with_published_base(self, base: Base) -> Usage:
        weights = _checked_base(self._stored, self._model)
        if not base.revision:
            _warn_if_changed(self._model, weights)
        _tell_of_length(self._source, self._trained)
        unrounded = self._writer.unrounded_modules(self._rounded) if self._rounded else None
        usage = replace(self._usage, base=base.pretrained, revision=base.revision)
        if pad_token_of(self._trained) != pad_token_of(self._source):
            usage = replace(usage, pad_id=pad_token_of(self._trained))
        return replace(usage, unrounded=unrounded)


def _as_trained(writer: Writer, tokenizer: ExportedTokenizer) -> dict[str, Any]:
    """The source's settings, with the tokens at which the run's model stops, or that it skips."""
    if not writer.model.has_score_head:
        return as_trained(writer.trained_source, tokenizer.stop_tokens, writer.vocab)
    has_row = tokenizer.pad_id is not None and tokenizer.pad_id < writer.vocab
    return with_pad_token(writer.trained_source, tokenizer.pad_id if has_row else None)


def _writer(manifest: Manifest, config: Config) -> Writer:
    stored = StoredModel(
        config=replace(config, lora=with_stored_targets(config.lora, manifest)),
        source=manifest.source or {},
        shapes=manifest.shapes,
        trained=manifest.pieces,
        architecture=read_architecture(manifest.architecture) if manifest.architecture else None,
    )
    return backend_class("native" if stored.architecture else "transformers").writer(stored)


def _tell_of_length(source: dict[str, Any], trained: dict[str, Any]) -> None:
    """The stated length changes nothing that the model computes, but servers enforce it."""
    length = trained["config"].get("max_position_embeddings")
    if length != source["config"].get("max_position_embeddings"):
        console.say(
            f"The adapter was trained on {length} tokens, which is more than its base's "
            "max_position_embeddings. For a server that enforces that limit, export with --merge."
        )


def _checked_base(stored: Checkpoint, model: ModelSpec) -> WeightSource:
    base = located_base(stored)
    if origins := [*base.checkpoints, *filter(None, [base.pretrained])]:
        console.say(f"The checkpoint names its frozen weights as those of {', '.join(origins)}.")
    weights = frozen.base_weights(base, model, open_sound)
    sums: dict[str, frozen.ShardSums] = defaultdict(dict)  # experts are read one by one

    def checked(param: ParamSpec, shard: Shard) -> Tensor:
        values = weights(param, shard)
        sums[param.name][param.name, shard] = frozen.shard_sum(values, shard)
        frozen.check_sums(base, frozen.whole_sums(model, [sums[param.name]]))
        return values

    return checked


def _read_frozen(model: ModelSpec, weights: WeightSource) -> None:
    for param in model.params.values():
        if not param.trainable:
            weights(param, param.shard())


def _warn_if_changed(model: ModelSpec, weights: WeightSource) -> None:
    """A changed base does not stop the export, because the original may lie elsewhere."""
    try:
        _read_frozen(model, weights)
    except InputError as error:
        console.say(f"Warning: this adapter's base is not as it was. {error}")
