"""The model card of an export. It is made to be published, so it names only what is on the hub."""

import re
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from trainer import __version__
from trainer.checkpoint.manifest import Checkpoint, Manifest
from trainer.config.keys import SPECS, show
from trainer.config.schema import Config
from trainer.console.redaction import redacted
from trainer.errors import InputError
from trainer.hub.classifier import AUTO_CLASS
from trainer.hub.usage import Usage
from trainer.runs.run import read_run

_ON_THE_HUB = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)@([0-9a-f]{40})")
_OWN_FOLDER = "path/to/this/model"
_OTHER_FOLDER = "path/to/the/base"
# No key that may hold a path, a secret or free text is among these.
_SETTINGS = (
    *("loss.beta", "loss.sft_weight", "loss.margin", "loss.clip", "loss.top_k", "loss.z_weight"),
    *("optim.kind", "optim.lr", "optim.lr_decay", "optim.warmup_steps", "optim.warmup_fraction"),
    *("optim.weight_decay", "optim.clip", "train.global_batch_size", "data.seq_len"),
    *("train.precision", "train.seed"),
)
_LORA_SETTINGS = ("lora.rank", "lora.alpha", "lora.dropout", "lora.also_train", "lora.quantize")


def write_card(folder: Path, stored: Checkpoint, config: Config, usage: Usage | None) -> None:
    """`usage` is None for plain tensors, which no library loads."""
    manifest = stored.manifest
    sections = [
        f"---\n{yaml.safe_dump(_metadata(manifest, config, usage), sort_keys=False)}---",
        "# LoRA adapter" if usage and usage.base else "# Model",
        f"Trained with Stagewise {_code(manifest.version)} and exported with {__version__}.",
        _table(["what", "value"], _origins(manifest, config)),
        "## Settings",
        _table(["key", "value"], _settings(config)),
        "## Held-out figures",
        _held_out(stored),
    ]
    if usage:
        sections += ["## Use", *_without_paths(usage).paragraphs()]
    with open(folder / "README.md", "x", encoding="utf-8") as file:
        file.write(redacted("\n\n".join(sections)) + "\n")


def _hub_name(name: str | None, revision: str | None = None) -> str | None:
    """A run pins what it takes from the hub to a commit. All else may be a local path."""
    found = _ON_THE_HUB.fullmatch(f"{name}@{revision}" if revision else str(name))
    return found[1] if found else None


def _metadata(manifest: Manifest, config: Config, usage: Usage | None) -> dict[str, Any]:
    """What the hub reads. It would load the `base_model` of an adapter as that adapter's base."""
    metadata: dict[str, Any] = {}
    base = _hub_name(config.model.pretrained, config.model.revision)
    if usage:
        scores = usage.model_class == AUTO_CLASS
        metadata["library_name"] = "peft" if usage.base else "transformers"
        metadata["pipeline_tag"] = "text-classification" if scores else "text-generation"
        base = _hub_name(usage.base, usage.revision) if usage.base else base
    if base:
        metadata["base_model"] = base
    if dataset := _hub_name(config.data.dataset):
        metadata["datasets"] = [dataset]
    return metadata | {"tags": ["stagewise", config.loss.kind]}


def _origins(manifest: Manifest, config: Config) -> list[list[str]]:
    model = config.model
    position = manifest.position
    rows = {"base": "random weights"}
    if model.pretrained:
        rows["base"] = _origin(model.pretrained, model.revision, "a local model")
    if kind := (manifest.source or {}).get("config", {}).get("model_type") or model.family:
        rows["architecture"] = _code(kind)
    if model.adapter:
        rows["first adapter"] = _origin(model.adapter, None, "a local adapter")
    if config.checkpoint.init_from:
        rows["first weights"] = "a checkpoint of an earlier run"
    rows["loss"] = _code(config.loss.kind)
    if config.loss.teacher:
        revision = (position.reference or {}).get("revision")
        rows["teacher"] = _origin(config.loss.teacher, revision, "a local model")
    own_data = "local files" if config.data.path else "the built-in sample"
    rows["data"] = _origin(config.data.dataset, None, own_data)
    rows["steps"] = f"{position.step:,}"
    rows["tokens"] = f"{position.tokens:,}"
    return [list(row) for row in rows.items()]


def _origin(name: str | None, revision: str | None, otherwise: str) -> str:
    if not _hub_name(name, revision):
        return otherwise
    return _code(f"{name}@{revision}" if revision else name)


def _settings(config: Config) -> list[list[str]]:
    rows = []
    for key in _SETTINGS + _LORA_SETTINGS * bool(config.lora.rank):
        kind = attrgetter(f"{key.split('.')[0]}.kind")(config) if SPECS[key].only else ""
        value = attrgetter(key)(config)
        if value is not None and (not kind or kind in SPECS[key].only.split()):
            rows.append([_code(key), _code(show(value))])
    return rows


def _held_out(stored: Checkpoint) -> str:
    """The last evaluation on the checkpoint's data up to its step, if it still lies in its run."""
    root = stored.folder.resolve().parent
    try:
        curves = read_run(root.parent).history.curves if root.name == "checkpoints" else {}
    except InputError:  # a damaged summary must not cost the export
        curves = {}
    position = stored.manifest.position
    steps = range(position.data_from_step, position.step + 1)
    rows = []
    for name, curve in curves.items():
        points = zip(curve.steps, curve.values, strict=True)
        earlier = [point for point in points if point[0] in steps]
        if name.startswith("eval/") and earlier:
            step, value = earlier[-1]
            rows.append([_code(name), f"{value:.5g}", f"{step:,}"])
    return _table(["metric", "value", "at step"], rows) if rows else "None were recorded."


def _without_paths(usage: Usage) -> Usage:
    base = usage.base
    if base and not _hub_name(base, usage.revision):
        base = f"{_OWN_FOLDER}/base" if usage.has_own_base else _OTHER_FOLDER
    return replace(usage, folder=_OWN_FOLDER, base=base)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _code(text: object) -> str:
    """Markdown for a table's cell, in which nothing of the text is markup."""
    printable = "".join(c if c.isprintable() else " " for c in str(text))
    return "`{}`".format(printable.replace("`", "'").replace("\\", "/").replace("|", "\\|"))
