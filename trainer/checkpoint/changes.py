"""How the config of a resumed run differs from the one that it last ran with."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config import stored
from trainer.config.keys import DEFAULTS, RETENTION_KEYS, flatten, nest, show
from trainer.config.rules import holds_out
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.runs.files import CONFIG

# These only say where the checkpoint is, which the run announces anyway.
_UNLISTED = ("run.dir", "checkpoint.resume")
# Values that mean the same once a run has stored them.
_SAME: dict[str, tuple[object, ...]] = {
    "lora.also_train": ([], None),
    "model.backend": ("auto", "native"),
}


def stored_config(tree: dict[str, Any]) -> Config:
    """A manifest's config. Keys that were added since it was written have their defaults."""
    given = {f"{name}.{k}": v for name in vars(Config()) for k, v in tree.get(name, {}).items()}
    known = nest({k: v for k, v in stored.with_new_keys(given).items() if k in DEFAULTS})
    return Config(**{name: replace(keys, **known[name]) for name, keys in vars(Config()).items()})


def last_start(config: Config) -> Config | None:
    """The config that is stored in `run.dir`, which `--from` would take."""
    with suppress(InputError):  # a crash may have emptied the file
        return stored.load(Path(str(config.run.dir), CONFIG))
    return None


def change_notice(tree: dict[str, Any], config: Config, own_folder: bool) -> str:
    """Lines that list each key that differs from the checkpoint's config or from the last start.

    The two differ if the last start ended before it saved a checkpoint.
    """
    earlier = [stored_config(tree)]
    if own_folder and (last := last_start(config)):
        earlier.insert(0, last)
    now = _values(config)
    changes = {
        key: f"\n  {key} was {show(value)} and is now {show(now[key])}"
        for then in earlier
        for key, value in _values(then).items()
        if _differs(key, value, now[key])
    }
    if not holds_out(config.data):  # older runs stored a default here, which had no effect
        changes.pop("train.eval_batches", None)
    return f"\nThese keys differ from the last start:{''.join(changes.values())}" if changes else ""


def _differs(key: str, then: object, now: object) -> bool:
    if key in RETENTION_KEYS:
        if now is None:  # it will be as it was
            return False
        if then is None:  # version 0.1.0 had no checkpoint.keep_best
            return bool(now)
    same = _SAME.get(key, ())
    return then != now and key not in _UNLISTED and not (then in same and now in same)


def _values(config: Config) -> dict[str, Any]:
    return flatten(stored.to_dict(config))
