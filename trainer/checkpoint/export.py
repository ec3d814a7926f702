"""Exports a checkpoint of any mesh as a Hugging Face folder, in one process."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainer import console
from trainer.checkpoint import base as frozen
from trainer.checkpoint import folder
from trainer.checkpoint.architecture import read_architecture
from trainer.checkpoint.best import best_candidates
from trainer.checkpoint.draft import drafting
from trainer.checkpoint.export_tokenizer import ExportedTokenizer
from trainer.checkpoint.manifest import Checkpoint, Manifest, open_checkpoint, verify_files
from trainer.checkpoint.tensors import read_shard
from trainer.config.keys import build, flatten
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.hub.exported_config import as_trained, builtin_source, with_length
from trainer.hub.files import GENERATION
from trainer.hub.tensor_files import LazyTensor
from trainer.hub.writing import NativeExport, write_adapter, write_settings, write_shards
from trainer.models.native import native_spec
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource

if TYPE_CHECKING:
    from trainer.library.export import LibraryExport


def export(source: Path, out: Path, merge: bool = False, best: bool = False) -> None:
    """`out` appears whole or not at all, and nothing in it is ever replaced."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is never overwritten. Name a new folder.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point. Name a new folder in it, such as {out}/model.")
    stored, passed_over = _best(source) if best else folder.offered(source, _verified)
    for reason in passed_over:
        console.say(reason)
    try:
        with drafting(out) as draft:
            what = _write(stored, draft, out, merge)
    except OSError as error:
        raise RunError(f"Exporting to {out} failed, and left nothing there: {error}.") from None
    console.say(f"Exported {stored.folder} to {out}, as {what}.")


def _best(source: Path) -> tuple[Checkpoint, list[str]]:
    losses = best_candidates(source)
    stored, damaged = folder.first_sound(list(losses), _verified)
    chosen = f"The best checkpoint is {stored.folder.name}, with an eval/loss of "
    return stored, [*map(str, damaged), f"{chosen}{losses[stored.folder]:.4f}."]


def _verified(path: Path) -> Checkpoint:
    stored = open_checkpoint(path)
    verify_files(stored)
    return stored


def _write(stored: Checkpoint, draft: Path, out: Path, merge: bool) -> str:
    """Fill the draft, which will become `out`, and return what it holds, in words."""
    manifest = stored.manifest
    config = build(flatten(manifest.config))
    tokenizer = ExportedTokenizer(manifest, config)
    tokenizer.write(draft)
    if not (manifest.architecture or manifest.source):
        _write_plain(stored, draft)
        return "plain safetensors"
    writer, source, trained = _writer(manifest, config)
    trained = as_trained(trained, tokenizer.stop_tokens, writer.vocab)
    model, base, own = writer.model, manifest.base, partial(read_shard, stored)
    if not (base and config.lora.rank):
        writer.write_model(draft, trained, own)
        if base:  # what it has copied from the source must be what training used
            _read_frozen(model, _checked_base(stored, model))
        return "a Hugging Face model"
    weights = _checked_base(stored, model)
    if merge:
        writer.write_model(draft, trained, frozen.merged_weights(stored, model, weights))
        return "a Hugging Face model with the adapters merged"
    if base.pretrained and not base.checkpoints:
        name, revision = base.pretrained, base.revision
        if not revision:
            _warn_if_changed(model, weights)
        _add_what_the_base_lacks(source, trained, draft, out)
    else:  # no Hugging Face model is this adapter's base yet
        name, revision = str(out / "base"), None
        (draft / "base").mkdir()
        writer.write_model(draft / "base", trained, weights)
        tokenizer.write(draft / "base")
    write_adapter(draft, *writer.adapter(config.lora, name, revision, own))
    return f"a PEFT adapter for {name}"


def _writer(
    manifest: Manifest, config: Config
) -> tuple["NativeExport | LibraryExport", dict[str, Any], dict[str, Any]]:
    """The writer, the source's record, and that record with the length that was trained."""
    source, seq_len = manifest.source or {}, config.data.seq_len
    if not manifest.architecture:
        from trainer.library.export import LibraryExport

        return LibraryExport(source, config.model, manifest.shapes, manifest.pieces), source, source
    architecture = read_architecture(manifest.architecture)
    model = native_spec(config.model.kind, architecture, config.lora, seq_len)
    source = source or builtin_source(model, seq_len)
    longer = source | {"config": with_length(source["config"], architecture, seq_len)}
    return NativeExport(model), source, longer


def _add_what_the_base_lacks(
    source: dict[str, Any], trained: dict[str, Any], draft: Path, out: Path
) -> None:
    """peft and transformers take all settings from an adapter's base, which is not ours to edit."""
    name = "generation_config" if source["generation_config"] else "config"
    if (stop := trained[name].get("eos_token_id")) != source[name].get("eos_token_id"):
        write_settings(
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


def _checked_base(stored: Checkpoint, model: ModelSpec) -> WeightSource:
    base = stored.manifest.base
    assert base
    if origins := [*base.checkpoints, *filter(None, [base.pretrained])]:
        console.say(f"The checkpoint names its frozen weights as those of {', '.join(origins)}.")
    weights = frozen.base_weights(base, model, _verified)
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


def _write_plain(stored: Checkpoint, draft: Path) -> None:
    """The user's function is not called: a checkpoint never makes code run."""
    manifest = stored.manifest
    params = [ParamSpec(name, tuple(manifest.shapes[name])) for name in manifest.pieces]
    entries = {
        p.name: LazyTensor("F32", p.shape, partial(read_shard, stored, p, p.shard()))
        for p in params
    }
    write_shards(draft, entries)
    if left_out := [name for name in manifest.shapes if name not in entries]:
        console.say(f"Frozen parameters are left out, as in checkpoints: {', '.join(left_out)}.")
