"""Keeps a copy of the files of `model.config` in the run, which then needs nothing outside it."""

import hashlib
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint import folder
from trainer.config.schema import Config, ModelConfig
from trainer.data.tokenizer_files import find_files
from trainer.hub.files import GENERATION, PROCESSORS, files_source, local_folder, optional_file

_COPY = re.compile(r"config-[0-9a-f]{12}")


def _copy_name(source: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if _COPY.fullmatch(path.name):
        return path.name
    return f"config-{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def with_kept_config(model: ModelConfig, checkpoint: Path) -> ModelConfig:
    """Name the copy beside this checkpoint, if the file or folder of `model.config` is gone."""
    if not model.config or Path(model.config).expanduser().exists():
        return model
    copy = checkpoint.resolve().parent / _copy_name(model.config)
    return replace(model, config=str(copy)) if copy.is_dir() else model


def keep_config(config: Config, resumes: bool) -> None:
    """Copy the settings and the tokenizer, but no weights. A hub's commit needs no copy."""
    model = config.model
    if not (model.config and local_folder(model)):
        return
    root = folder.checkpoints_folder(config)
    final = root / _copy_name(model.config)
    if final.exists() and (resumes or final.samefile(model.config)):
        return
    files = {name: optional_file(model, name) for name in ("config.json", GENERATION, *PROCESSORS)}
    if not config.data.tokenizer and (source := files_source(model)):
        files |= find_files("model.config", source, None, everything=True)
    root.mkdir(exist_ok=True)
    draft = folder.scratch(root, final.name)
    for name, path in files.items():
        if path:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
            folder.sync(draft / name)
    if final.exists():  # an earlier start saved no checkpoint, and its files may differ
        shutil.rmtree(final)
    folder.publish(draft, final)
