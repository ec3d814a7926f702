"""Finds the checkpoint that a run starts from, and what the run keeps of it, without torch."""

import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.checkpoint.changes import last_start, stored_config
from trainer.checkpoint.folder import (
    checkpoints_folder,
    divergence_notice,
    first_sound,
    is_diverged,
    steps,
    undiverged,
)
from trainer.checkpoint.kept_config import with_kept_config
from trainer.config.fields import Affects
from trainer.config.keys import affecting
from trainer.config.overrides import quote
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.hub.files import pinned, source_name


@dataclass(frozen=True)
class Origin:
    """The checkpoints that a run may start from."""

    folders: list[Path]  # the newest first
    weights_only: bool = False
    own: bool = False  # they lie in this run's folder
    notices: list[str] = field(default_factory=list)
    diverged: list[Path] = field(default_factory=list)  # this run's own, which are passed over


def find_origin(config: Config) -> Origin | None:
    """The run's own checkpoints come first, so that a requeued job never rewinds."""
    rule = config.checkpoint
    if own := steps(checkpoints_folder(config)):
        if rule.resume == "never":
            raise InputError(
                f"checkpoint.resume=never, but run.dir={config.run.dir} holds checkpoints up to "
                f"{own[0].name}. Use another run.dir to start anew, or checkpoint.resume=auto "
                "to go on."
            )
        usable = [folder for folder in own if not is_diverged(folder)]
        if not usable:  # a run never starts over by itself
            return Origin(own, own=True, notices=[divergence_notice(own[0])])
        return Origin(usable, own=True, diverged=[f for f in own if f not in usable])
    if rule.resume not in ("auto", "never"):
        folders, notices = undiverged(rule.resume, f"checkpoint.resume={rule.resume}")
        return Origin(folders, notices=notices)
    if rule.init_from:
        folders, notices = undiverged(rule.init_from, f"checkpoint.init_from={rule.init_from}")
        return Origin(folders, weights_only=True, notices=notices)
    return None


def _override(key: str, text: str) -> str:
    """Quote a text that the override grammar would read as a sweep, a list or a reference."""
    if re.fullmatch(r"[\w/.+-]+", text) and text.lower() not in ("null", "none"):
        return f"{key}={text}"
    return f"{key}=" + quote(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def resume_command(config: Config) -> str:
    """The command that starts the run in `run.dir` again, with the settings stored there."""
    folder = str(config.run.dir)
    words = ["stagewise", "--from", folder, _override("run.dir", folder)]
    if config.run.name:
        words.append(_override("run.name", config.run.name))
    if config.checkpoint.resume == "never":
        words.append("checkpoint.resume=auto")
    if (last_start(config) or config).checkpoint.new_data:  # no checkpoint may know that data yet
        words.append("checkpoint.new_data=true")
    return shlex.join(words)


def last_undiverged(config: Config) -> Path | None:
    """The run's newest checkpoint from before any divergence."""
    return next((f for f in steps(checkpoints_folder(config)) if not is_diverged(f)), None)


def how_to_resume(config: Config) -> str | None:
    """Say how to resume the run, or return None if it has no sound checkpoint of its own."""
    latest = last_undiverged(config)
    return f"To go on from {latest.name}: {resume_command(config)}" if latest else None


def pin_revision(config: Config) -> Config:
    """Fix a hub's model and data set to one commit each: the checkpoint's, if there is one.

    The checkpoint also gives the token tables that LoRA trains and the limit on a chat's length,
    and a run that could have no trunks goes on without them.
    """
    model = config.model
    earlier_dataset = None
    tables_open = config.lora.rank and config.lora.also_train is None
    open_choices = (
        config.data.dataset,
        source_name(model) and not model.revision,
        config.lora.rank,
        config.data.max_len is None,
        config.schedule.open_trunks is None,
    )
    if any(open_choices) and config.run.dir and (origin := find_origin(config)):
        model = with_kept_config(model, origin.folders[0])
        earlier = stored_config(first_sound(origin.folders)[0].manifest.config)
        if model.revision is None and source_name(earlier.model) == source_name(model):
            model = replace(model, revision=earlier.model.revision)
        if earlier.model.adapter and not origin.weights_only:
            model = replace(model, adapter=_resumed_adapter(model.adapter, earlier.model.adapter))
        # That the tables stayed frozen says nothing about other data.
        has_other_data = origin.weights_only or config.checkpoint.new_data
        if tables_open and (earlier.lora.also_train or not has_other_data):
            config = replace(config, lora=replace(config.lora, also_train=earlier.lora.also_train))
        goes_on = not origin.weights_only and earlier.data.seq_len == config.data.seq_len
        if goes_on and config.data.max_len is None:
            config = replace(config, data=replace(config.data, max_len=earlier.data.max_len))
        is_alike = (
            goes_on
            and earlier.train.micro_batch_tokens == config.train.micro_batch_tokens
            and earlier.loss.kind == config.loss.kind
        )
        if is_alike and (earlier.schedule.open_trunks, config.schedule.open_trunks) == (0, None):
            config = replace(config, schedule=replace(config.schedule, open_trunks=0))
        earlier_dataset = None if origin.weights_only else earlier.data.dataset
    if config.data.dataset:
        from trainer.data.sources import splits

        config = replace(config, data=splits.pinned(config.data, earlier_dataset))
    return replace(config, model=pinned(model)) if source_name(model) else config


def _resumed_adapter(given: str | None, earlier: str) -> str:
    """A run keeps the adapter that it started from, and its commit. Only a folder may move."""
    return given if given and Path(given).is_absolute() else earlier


def plan_inputs(tree: dict[str, Any]) -> dict[str, Any]:
    """The part of a stored config that decides the plan."""
    return affecting(stored_config(tree), Affects.PLAN)
