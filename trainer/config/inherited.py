"""Tells the user what a stored config makes a job run, read or contact, before it does."""

import dataclasses
import functools
import os

from trainer import console
from trainer.config import targets
from trainer.config.keys import DEFAULTS, flatten, show
from trainer.config.schema import Config

_EFFECTS = {
    "model._target_": "imports and calls",
    "model.args": "passes it",
    "launcher.setup": "runs the shell lines",
    "launcher.sbatch": "gives sbatch",
    "launcher.hostfile": "logs in to the hosts in",
    "wandb.entity": "reports to",
    **dict.fromkeys(("model.pretrained", "checkpoint.resume", "checkpoint.init_from"), "reads"),
    **dict.fromkeys(("data.path", "data.eval_path", "data.tokenizer"), "reads"),
    **dict.fromkeys(("data.dataset", "data.chat_template", "partition.from_run"), "reads"),
}


def announce(config: Config, stored: Config, source: object) -> None:
    """List what `config` has taken over from `stored`, and refuse a target in a library.

    Call this before anything acts on a config that was read from a run or a checkpoint.
    """
    now, then = (flatten(dataclasses.asdict(each)) for each in (config, stored))
    if config.model._target_ and config.model._target_ == stored.model._target_:
        targets.check_name(config.model._target_)
    if "{%" in str(now["data.chat_template"]) and not os.path.exists(now["data.chat_template"]):
        del now["data.chat_template"]  # it is the template itself, which runs in a sandbox
    lines = [
        f"  {effect} {key}={show(now[key])}".replace("\n", "\n    ")
        for key, effect in _EFFECTS.items()
        if key in now and now[key] not in (DEFAULTS[key], "never") and _keeps(now[key], then[key])
    ]
    if lines and os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        _tell_once("\n".join([f"With the config stored in {source}, a job", *lines]))


def _keeps(now: object, then: object) -> bool:
    """Mappings are merged, so a stored entry may remain beside those that the user gave."""
    if isinstance(now, dict) and isinstance(then, dict):
        return any(_keeps(value, then[key]) for key, value in now.items() if key in then)
    return now == then


@functools.cache
def _tell_once(notice: str) -> None:
    """A sweep composes a config for each of its jobs."""
    console.tell(notice)
