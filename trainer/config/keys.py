"""Checks plain values, given by dotted key, against the schema and builds a Config of them."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from trainer.config.fields import Affects, KeySpec, spec_of
from trainer.config.schema import MAX_MICROBATCHES as MAX_MICROBATCHES
from trainer.config.schema import MAX_RANKS as MAX_RANKS
from trainer.config.schema import Config
from trainer.console import redaction
from trainer.errors import InputError

Values = dict[str, Any]  # by "section.key"

MAX_VALUES = 50_000  # in all the lists and mappings of one config
MAX_DEPTH = 32  # of lists and mappings inside each other

_SECTIONS: dict[str, Any] = {section.name: section.type for section in dataclasses.fields(Config)}
_FIELDS = {
    f"{name}.{field.name}": field
    for name, section in _SECTIONS.items()
    for field in dataclasses.fields(section)
}
TYPES: dict[str, Any] = {key: field.type for key, field in _FIELDS.items()}
SPECS = {key: spec_of(field) for key, field in _FIELDS.items()}
SECRET_KEYS = [key for key, spec in SPECS.items() if spec.secret]
RETENTION_KEYS = ("checkpoint.keep", "checkpoint.keep_every", "checkpoint.keep_best")


def affects(key: str, what: Affects) -> bool:
    """A name that is no key, such as a field that only an architecture has, affects everything."""
    return bool(SPECS.get(key, KeySpec()).affects & what)


def affecting(config: Config, what: Affects) -> Values:
    """The values of the keys that affect `what`, in the schema's order."""
    return {key: attrgetter(key)(config) for key in SPECS if affects(key, what)}


def values_of(config: Config) -> Values:
    return flatten(dataclasses.asdict(config))


def flatten(tree: Mapping[str, Any]) -> Values:
    values: Values = {}
    for name, section in tree.items():
        if name not in _SECTIONS:
            raise unknown_key(str(name))
        if section is None:  # a heading with all its keys commented out
            continue
        if not isinstance(section, dict):
            raise InputError(
                f"{name}: {show(section)} is not a set of keys. A config file chooses an option "
                f"in its defaults list: `- override /{name}: OPTION`."
            )
        values |= {f"{name}.{key}": value for key, value in section.items()}
    return values


def nest(values: Values) -> dict[str, Values]:
    tree: dict[str, Values] = {name: {} for name in _SECTIONS}
    for key, value in values.items():
        section, _, name = key.partition(".")
        tree[section][name] = value
    return tree


DEFAULTS = values_of(Config())


def build(values: Values, suggested: Values | None = None) -> Config:
    """Every config is made here, so this is also where a process learns its secrets.

    `suggested` has the defaults that the model's preset changes, for the messages.
    """
    _check_size(values)
    redaction.learn([values.get(key) for key in SECRET_KEYS])
    defaults = DEFAULTS | (suggested or {})
    checked = {key: _checked(key, value, defaults) for key, value in values.items()}
    return Config(**{name: _SECTIONS[name](**keys) for name, keys in nest(checked).items()})


def _check_size(values: Values) -> None:
    pending = [(key, value, 0) for key, value in values.items()]
    count = 0
    while pending:
        key, value, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(
                f"{key} is too large: a config holds up to {MAX_VALUES:,} values, nested up to "
                f"{MAX_DEPTH} deep. Name a file, folder or glob in place of its contents."
            )
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            pending += [(key, item, depth + 1) for item in items]


def show(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value).removesuffix(".0" * isinstance(value, float))


def either(choices: Iterable[Any]) -> str:
    *others, last = map(show, choices)
    return f"{', '.join(others)} or {last}" if others else last


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def unknown_key(key: str) -> InputError:
    public = [known for known in TYPES if not known.endswith(".kind")]
    section = key.partition(".")[0]
    name = key.rpartition(".")[2]
    moved = [known for known in public if known.endswith(f".{name}")]
    siblings = [known.partition(".")[2] for known in public if known.startswith(f"{section}.")]
    if moved:
        hint = f" Did you mean {either(moved)}?"
    elif siblings:
        hint = suggest(name, siblings, f"{section}.")
    else:
        hint = suggest(key, [*public, *_SECTIONS, "experiment"])
    listing = f" The keys of {section} are {', '.join(siblings)}." if siblings else ""
    return InputError(f"{key} is not a key.{hint or listing or ' See stagewise --help.'}")


def _bare(key: str) -> Any:
    """The key's type, without the `None` that leaves it open."""
    wanted = TYPES.get(key)
    return get_args(wanted)[0] if isinstance(wanted, UnionType) else wanted


def holds_text(key: str) -> bool:
    return _bare(key) in (Any, str, list[str], dict[str, str | None])


def holds_mapping(key: str) -> bool:
    return get_origin(_bare(key)) is dict


def _checked(key: str, value: Any, defaults: Values) -> Any:
    if key not in TYPES:
        raise unknown_key(key)
    wanted = _bare(key)
    spec = SPECS[key]
    auto = value == "auto" and (wanted is not str or spec.auto)
    if wanted is Any:
        return value
    if NoneType in get_args(TYPES[key]) and (value is None or auto):
        return None
    if spec.choices:
        for choice in spec.choices:
            if str(choice) == str(value).lower():
                return choice
        raise InputError(f"{key}={show(value)} is unknown. Use {key}={either(spec.choices)}.")
    lists = [each for each in get_args(TYPES[key]) if get_origin(each) is list]
    if isinstance(value, list) and lists and get_origin(wanted) is not list:
        wanted = lists[0]
    try:
        return _typed(key, wanted, value)
    except ValueError as rule:
        example = f" The default is {show(defaults[key])}." if defaults[key] else ""
        raise InputError(f"{key}={show(value)} is not allowed. Give {rule}.{example}") from None


def _typed(key: str, wanted: Any, value: Any) -> Any:
    if get_origin(wanted) is list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_typed(key, get_args(wanted)[0], item) for item in items]
    if wanted == dict[str, str | None] and isinstance(value, dict):
        return {str(k): None if v is None else _scalar(key, str, v) for k, v in value.items()}
    return _scalar(key, get_origin(wanted) or wanted, value)


def _scalar(key: str, wanted: type, value: Any) -> Any:
    if wanted in (int, float):
        return _number(key, wanted, value)
    if wanted is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if not isinstance(value, wanted) or value == "":
        # YAML reads 12:00:00 as 43200 and 010 as 8, so a number is never taken for text.
        rules = {bool: "true or false", dict: "keys with values, as in {name:1}"}
        raise ValueError(rules.get(wanted, "some text, in quotes if it looks like a number"))
    return value


def _number(key: str, wanted: type, value: Any) -> float:
    spec = SPECS[key]
    rule = "a whole number" if wanted is int else "a number"
    rule += " of 0 or more" if spec.zero else " above 0"
    try:
        number = float(value)  # text too, as environment variables are
    except (TypeError, ValueError, OverflowError):
        raise ValueError(rule) from None
    too_small = number < 0 or (number == 0 and not spec.zero)
    if isinstance(value, bool) or not math.isfinite(number) or too_small:
        raise ValueError(rule)
    if wanted is int and not number.is_integer():
        raise ValueError(rule)
    if spec.below_one and number >= 1:
        raise ValueError(f"{rule}, below 1")
    if number > spec.most:
        raise ValueError(f"{rule}, up to {spec.most}")
    return wanted(number)
