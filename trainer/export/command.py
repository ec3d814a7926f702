"""Exports a checkpoint of any mesh as a Hugging Face folder, in one process."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer import console
from trainer.checkpoint import folder
from trainer.checkpoint.best import best_candidates
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.kept_config import with_kept_config
from trainer.checkpoint.manifest import Checkpoint, Manifest
from trainer.checkpoint.tensors import read_shard
from trainer.config.keys import build, flatten
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.export.card import write_card
from trainer.export.draft import drafting
from trainer.export.model import ModelExport, open_sound
from trainer.export.tokenizer import ExportedTokenizer
from trainer.hub.names import HubTensor
from trainer.hub.usage import Usage
from trainer.hub.writing import lazy_tensor, write_shards
from trainer.models.parameters import ParamSpec


def export(source: Path, out: Path, merge: bool = False, best: bool = False) -> None:
    """`out` appears whole or not at all, and nothing in it is ever replaced."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is never overwritten. Name a new folder.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point. Name a new folder in it, such as {out}/model.")
    holds = Holds()
    read = holds.before(open_sound)
    stored, passed_over = _best(source, read) if best else folder.offered(source, read)
    for reason in passed_over:
        console.say(reason)
    try:
        with holds, drafting(out) as draft:
            config = _stored_config(stored)
            what, usage = _write(stored, config, draft, out, merge)
            write_card(draft, stored, config, usage)
    except OSError as error:
        raise RunError(f"Exporting to {out} failed, and left nothing there: {error}.") from None
    console.say(f"Exported {stored.folder} to {out}, as {what}.")
    for paragraph in usage.paragraphs() if usage else ():
        console.say(f"\n{paragraph}")


def _best(source: Path, read: Callable[[Path], Checkpoint]) -> tuple[Checkpoint, list[str]]:
    losses = best_candidates(source)
    stored, damaged = folder.first_sound(list(losses), read)
    chosen = f"The best checkpoint is {stored.folder.name}, with an eval/loss of "
    return stored, [*map(str, damaged), f"{chosen}{losses[stored.folder]:.4f}."]


def _stored_config(stored: Checkpoint) -> Config:
    config = build(flatten(stored.manifest.config))
    return replace(config, model=with_kept_config(config.model, stored.folder))


def _write(
    stored: Checkpoint, config: Config, draft: Path, out: Path, merge: bool
) -> tuple[str, Usage | None]:
    """Fill the draft, which will become `out`. Return what it holds, and how that is loaded."""
    manifest = stored.manifest
    config = _with_trained_length(config, manifest)
    tokenizer = ExportedTokenizer(manifest, config)
    tokenizer.write(draft)
    if not (manifest.architecture or manifest.source):
        _write_plain(stored, draft)
        return "plain safetensors", None
    model = ModelExport(stored, config, tokenizer, out)
    if not (manifest.base and config.lora.rank):
        return model.write_whole(draft)
    return model.write_merged(draft) if merge else model.write_adapter(draft)


def _with_trained_length(config: Config, manifest: Manifest) -> Config:
    """An export states the length that was trained, and a document may be longer than a row."""
    positions = int(manifest.data.get("longest_document", 0)) - 1  # its last token is only a label
    return replace(config, data=replace(config.data, seq_len=max(config.data.seq_len, positions)))


def _write_plain(stored: Checkpoint, draft: Path) -> None:
    """The user's function is not called: a checkpoint never makes code run."""
    manifest = stored.manifest
    params = [ParamSpec(name, tuple(manifest.shapes[name])) for name in manifest.pieces]
    weights = partial(read_shard, stored)
    entries = {param.name: lazy_tensor(HubTensor((param,)), weights) for param in params}
    write_shards(draft, entries)
    if left_out := [name for name in manifest.shapes if name not in entries]:
        console.say(f"Frozen parameters are left out, as in checkpoints: {', '.join(left_out)}.")
