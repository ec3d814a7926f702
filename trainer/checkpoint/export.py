"""From a checkpoint of any mesh to a Hugging Face folder, in one process, a tensor at a time."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import console
from trainer.checkpoint import base as frozen
from trainer.checkpoint import folder
from trainer.checkpoint.architecture import read_architecture
from trainer.checkpoint.draft import drafting
from trainer.checkpoint.export_tokenizer import ExportedTokenizer
from trainer.checkpoint.manifest import Stored, open_checkpoint, verify_files
from trainer.checkpoint.tensors import Entry, read_shard, write_tensors
from trainer.config.keys import build, flatten
from trainer.errors import InputError, RunError
from trainer.hub.exported_config import (
    adapter_settings,
    model_settings,
    with_length,
    with_stop_tokens,
)
from trainer.hub.files import GENERATION, INDEX, WEIGHTS
from trainer.hub.names import HEAD, HubTensor, hub_tensors, model_family
from trainer.models.architecture import Architecture
from trainer.models.native import native_spec
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource

SHARD_BYTES = 5 * 10**9


def export(source: Path, out: Path, merge: bool = False) -> None:
    """`out` appears whole or not at all, and nothing in it is ever replaced."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is never overwritten. Name a new folder.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point. Name a new folder in it, such as {out}/model.")
    stored, passed_over = folder.offered(source, _verified)
    for reason in passed_over:
        console.say(reason)
    try:
        with drafting(out) as draft:
            what = _write(stored, draft, out, merge)
    except OSError as error:
        raise RunError(f"Exporting to {out} failed, and left nothing there: {error}.") from None
    console.say(f"Exported {stored.folder} to {out}, as {what}.")


def _verified(path: Path) -> Stored:
    stored = open_checkpoint(path)
    verify_files(stored)
    return stored


def _write(stored: Stored, draft: Path, out: Path, merge: bool) -> str:
    manifest = stored.manifest
    config = build(flatten(manifest.config))
    tokenizer = ExportedTokenizer(manifest, config)
    tokenizer.write(draft)
    if not manifest.architecture:
        _write_plain(stored, draft)
        return "plain safetensors"
    shape = read_architecture(manifest.architecture)
    model = native_spec(config.model.kind, shape, config.lora, config.data.seq_len)
    source = manifest.source or {
        "config": model_settings(shape, config.data.seq_len),
        "generation_config": None,
        "dtypes": dict.fromkeys(hub_tensors(model), "F32"),
    }
    trained = _as_trained(source, shape, config.data.seq_len, tokenizer.stop_tokens)
    base = manifest.base
    if not base:
        _write_model(trained, model, partial(read_shard, stored), draft)
        return "a Hugging Face model"
    weights = _checked_base(stored, model)
    if merge:
        _write_model(trained, model, frozen.merged_weights(stored, model, weights), draft)
        return "a Hugging Face model with the adapters merged"
    if base.pretrained and not base.checkpoints:
        settings = adapter_settings(model, config.lora, base.pretrained, base.revision)
        if not base.revision:
            _warn_if_changed(model, weights)
        _add_what_the_base_lacks(source, trained, draft, out)
    else:
        # No Hugging Face model is this adapter's base yet.
        settings = adapter_settings(model, config.lora, str(out / "base"), None)
        (draft / "base").mkdir()
        _write_model(trained, model, weights, draft / "base")
        tokenizer.write(draft / "base")
    adapters = {
        name: _entry(tensor, "F32", partial(read_shard, stored))
        for name, tensor in hub_tensors(model, adapters=True).items()
    }
    write_tensors(draft / "adapter_model.safetensors", adapters)
    _write_json(draft / "adapter_config.json", settings)
    return f"a PEFT adapter for {settings['base_model_name_or_path']}"


def _as_trained(
    source: dict[str, Any], shape: Architecture, seq_len: int, stop_tokens: list[int]
) -> dict[str, Any]:
    """The source's settings, with the length and the stop tokens that the run has taught it."""
    stop_tokens = [token for token in stop_tokens if token < shape.vocab]
    settings = with_stop_tokens(with_length(source["config"], shape, seq_len), stop_tokens)
    generation = source["generation_config"]
    return source | {
        "config": settings,
        "generation_config": generation and with_stop_tokens(generation, stop_tokens),
    }


def _add_what_the_base_lacks(
    source: dict[str, Any], trained: dict[str, Any], draft: Path, out: Path
) -> None:
    """peft and transformers take all settings from an adapter's base, which is not ours to edit."""
    name = "generation_config" if source["generation_config"] else "config"
    if (stop := trained[name].get("eos_token_id")) != source[name].get("eos_token_id"):
        _write_json(
            draft / GENERATION, (trained["generation_config"] or {}) | {"eos_token_id": stop}
        )
        console.say(
            "Warning: the base model does not stop at the token that this adapter ends its answers "
            f"with. Generate with eos_token_id={stop}, as {out / GENERATION} says, or export with "
            "--merge."
        )
    length = trained["config"].get("max_position_embeddings")
    if length != source["config"].get("max_position_embeddings"):
        console.say(
            f"The adapter was trained on {length} tokens, which is more than its base's "
            f"max_position_embeddings. Load the base with max_position_embeddings={length}, or "
            "export with --merge."
        )


def _checked_base(stored: Stored, model: ModelSpec) -> WeightSource:
    base = stored.manifest.base
    assert base
    if origins := [*base.checkpoints, *filter(None, [base.pretrained])]:
        console.say(f"The checkpoint names its frozen weights as those of {', '.join(origins)}.")
    weights = frozen.base_weights(base, model, _verified)

    def checked(param: ParamSpec, shard: Shard) -> Tensor:
        values = weights(param, shard)
        part = {(param.name, shard): frozen.shard_sum(values, shard)}
        frozen.check_sums(base, frozen.whole_sums(model, [part]))
        return values

    return checked


def _warn_if_changed(model: ModelSpec, weights: WeightSource) -> None:
    """The adapter is worth having all the same: the original base may lie elsewhere."""
    try:
        for param in model.params.values():
            if not param.trainable:
                weights(param, param.shard())
    except InputError as error:
        console.say(f"Warning: this adapter's base is not as it was. {error}")


def _entry(tensor: HubTensor, dtype: str, weights: WeightSource) -> Entry:
    def make() -> Tensor:
        parts = [weights(param, param.shard()) for param in tensor.params]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.T if tensor.transposed else whole

    return Entry(dtype, tensor.shape, make)


def _write_model(
    source: dict[str, Any], model: ModelSpec, weights: WeightSource, draft: Path
) -> None:
    dtypes, tensors = source["dtypes"], hub_tensors(model)
    _write_json(draft / "config.json", source["config"])
    if source["generation_config"] is not None:
        _write_json(draft / GENERATION, source["generation_config"])
    # A source may leave the prefix out, and may hold a tied embedding under the head's name.
    spelled = {HEAD: next(iter(tensors.values())), **tensors}
    spelled |= {
        name.removeprefix(model_family(model).body_prefix): tensors[name] for name in tensors
    }
    _write_shards(draft, {name: _entry(spelled[name], dtypes[name], weights) for name in dtypes})


def _write_plain(stored: Stored, draft: Path) -> None:
    """The user's function is not called: a checkpoint never makes code run."""
    manifest = stored.manifest
    params = [ParamSpec(name, tuple(manifest.shapes[name])) for name in manifest.pieces]
    entries = {
        p.name: Entry("F32", p.shape, partial(read_shard, stored, p, p.shard())) for p in params
    }
    _write_shards(draft, entries)
    if left_out := [name for name in manifest.shapes if name not in entries]:
        console.say(f"Frozen parameters are left out, as in checkpoints: {', '.join(left_out)}.")


def _write_shards(draft: Path, entries: dict[str, Entry]) -> None:
    shards: list[dict[str, Entry]] = [{}]
    size = 0
    for name, entry in entries.items():
        size += entry.size
        if shards[-1] and size > SHARD_BYTES:
            shards.append({})
            size = entry.size
        shards[-1][name] = entry
    if len(shards) == 1:
        write_tensors(draft / WEIGHTS, entries)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(draft / file, shard)
        places |= dict.fromkeys(shard, file)
    total = sum(entry.size for entry in entries.values())
    _write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
