"""Tells the user what a stored config makes a job run, read or contact, before it does."""

import functools
import os

from trainer import console
from trainer.config import targets
from trainer.config.keys import DEFAULTS, SPECS, show, values_of
from trainer.config.schema import Config


def announce(config: Config, stored: Config, source: object) -> None:
    """List what `config` has taken over from `stored`, and refuse a target in a library.

    Call this before anything acts on a config that was read from a run or a checkpoint.
    """
    now = values_of(config)
    then = values_of(stored)
    for key in targets.RETURNS:
        if now[key] and now[key] == then[key]:
            targets.check_name(now[key], key)
    if "{%" in str(now["data.chat_template"]) and not os.path.exists(now["data.chat_template"]):
        del now["data.chat_template"]  # it is the template itself, which runs in a sandbox
    lines = [
        f"  {SPECS[key].action} {key}={show(value)}".replace("\n", "\n    ")
        for key, value in sorted(now.items(), key=lambda item: SPECS[item[0]].action == "reads")
        if SPECS[key].action and value not in (DEFAULTS[key], "never") and _keeps(value, then[key])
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
    """A sweep composes a config for each of its jobs, and would repeat the notice."""
    console.tell(notice)
