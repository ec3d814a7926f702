"""Writes a Config as resolved.yaml holds it, and reads it back."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from trainer.config.keys import MAX_VALUES, SECRET_KEYS, Values, build, flatten
from trainer.config.schema import Config
from trainer.config.shipped import shipped_hardware
from trainer.console.redaction import masked, without_variables
from trainer.errors import InputError

FORMAT = 1
MAX_BYTES = 4 << 20


def to_dict(config: Config) -> dict[str, Any]:
    """Plain values with no secret in them, for logs and trackers."""
    tree = dataclasses.asdict(config)
    for section, name in (key.split(".") for key in SECRET_KEYS):
        tree[section][name] = masked(tree[section][name])
    return map_text(tree, lambda _, text: without_variables(text))


def map_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Apply `change(nearest key, text)` to every string inside `value`."""
    if isinstance(value, dict):
        return {name: map_text(item, change, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


def dump(config: Config, redact: bool = True) -> str:
    """Write the config as YAML. Text that is not redacted may go to a pipe, never to a file."""
    tree = to_dict(config) if redact else dataclasses.asdict(config)
    return yaml.safe_dump({"format": FORMAT, **tree}, sort_keys=False, allow_unicode=True)


class _BoundedLoader(yaml.SafeLoader):
    """Stops early at a file that would expand to more than any config holds."""

    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > 2 * MAX_VALUES:  # each value may have a key
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values, which is the limit.")
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it holds an alias (*name). Write the value out in its place.")
        return super().compose_node(parent, index)


def loads(
    text: str | bytes, source: object = "The stored config", lacking: Values | None = None
) -> Config:
    """`lacking` gives values to keys that are newer than the text."""
    try:
        tree = yaml.load(text, _BoundedLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML for a config: {error}") from None
    number = tree.pop("format", None) if isinstance(tree, dict) else None
    if not isinstance(number, int):
        raise InputError(f"{source} is not the resolved.yaml of a run: it has no format number.")
    if number > FORMAT:
        raise InputError(
            f"{source} has format {number}, and this version reads up to {FORMAT}. "
            "Upgrade Stagewise."
        )
    return build(with_new_keys((lacking or {}) | flatten(tree)))


def with_new_keys(values: Values) -> Values:
    """Add the keys that are newer than a stored config, where their defaults would not fit it."""
    preset = shipped_hardware(str(values.get("hardware.kind")))
    added = {f"hardware.{name}": value for name, value in preset.items()}
    added["data.max_len"] = values.get("data.seq_len")  # up to 0.2.0 that was a chat's limit
    added["schedule.open_trunks"] = 0  # nor was anything sliced
    return added | values


def load(path: Path | str, lacking: Values | None = None) -> Config:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a run folder.") from None
    if len(data) > MAX_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config. "
            "Name a run folder, or its resolved.yaml."
        )
    return loads(data, path, lacking)
