"""Overrides as people type them, put into Hydra's grammar and read with it."""

import re
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trainer.config.keys import (
    DEFAULTS,
    MAX_DEPTH,
    Values,
    holds_mapping,
    holds_text,
    unknown_key,
)
from trainer.errors import InputError

GROUPS = (
    *("model", "mesh", "schedule", "partition", "memory"),
    *("data", "loss", "optim", "hardware", "launcher", "experiment"),
)

_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float)\(.*\)")
_QUOTED = re.compile(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", re.DOTALL)
_ESCAPED = re.compile(r"\\([\\()\[\]{}:=, \t])")
_WORD = re.compile(r"[\w./+-]+", re.ASCII)
_NOT_TEXT = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


@dataclass
class Choices:
    """The options and values that one source asks for, such as the command line."""

    options: dict[str, str] = field(default_factory=dict)
    values: Values = field(default_factory=dict)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_for_hydra(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


def is_sweep(override: str) -> bool:
    text = override.partition("=")[2]
    return len(_split(text)) > 1 or bool(_SWEEP_FUNCTION.fullmatch(text))


def normalize(override: str) -> str:
    """Check the key, and quote what Hydra would refuse or misread, unless that is done already."""
    key = key_of(override)
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        raise InputError(f"{key} has no effect here. Use run.dir, also for a sweep.")
    if is_for_hydra(override):
        return override
    if override.startswith("~"):
        _check_key(key)
        return f"~{key}"
    if "=" not in override:
        raise InputError(f"{override} is not an override. Write it as key=value.")
    _check_key(key)
    text = override.partition("=")[2]
    if not _SWEEP_FUNCTION.fullmatch(text):
        text = ",".join(_in_grammar(part, holds_text(key)) for part in _split(text))
    return f"{key}={text}"


def _check_key(key: str) -> None:
    section, _, name = key.partition(".")
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"{key[:40]}… is nested more than {MAX_DEPTH} deep. Use a shorter key.")
    if section in GROUPS and name == "kind":
        raise InputError(f"{key} is set by choosing an option. Use {section}=OPTION.")
    if not (key in GROUPS or key in DEFAULTS or holds_mapping(".".join(key.split(".")[:2]))):
        raise unknown_key(key)


def _split(text: str) -> list[str]:
    """Split at the commas that lie outside quotes and brackets."""
    parts = []
    start = 0
    depth = 0
    at = 0
    while at < len(text):
        opens_value = at == 0 or text[at - 1] in "[{,: "
        if skipped := _ESCAPED.match(text, at) or (opens_value and _QUOTED.match(text, at)):
            at = skipped.end()
            continue
        depth += (text[at] in "[{") - (text[at] in "]}")
        if depth > MAX_DEPTH:
            raise InputError(
                f"{text[:40]}… nests lists or mappings more than {MAX_DEPTH} deep, which is the "
                "limit. Put quotes around it if it is text."
            )
        if text[at] == "," and depth == 0:
            parts.append(text[start:at])
            start = at + 1
        at += 1
    return [*parts, text[start:]]


def _in_grammar(text: str, textual: bool) -> str:
    text = text.strip()
    ends = text[:1] + text[-1:]
    items = [item for item in _split(text[1:-1]) if item.strip()]
    if ends == "[]":
        return f"[{','.join(_in_grammar(item, textual) for item in items)}]"
    if ends == "{}" and all(re.match(r"""\s*['"]?[\w./-]+['"]?\s*:""", item) for item in items):
        pairs = [(name.strip(" '\""), rest) for name, rest in (x.split(":", 1) for x in items)]
        all_text = textual and "path" not in dict(pairs)  # a source has numbers beside its path
        entries = (f"{k}:{_in_grammar(v, all_text or k == 'path')}" for k, v in pairs)
        return "{" + ",".join(entries) + "}"
    if text == "None":  # how a W&B agent writes null
        return "null"
    plain = _WORD.fullmatch(text) and not (textual and _NOT_TEXT.fullmatch(text))
    if plain or _QUOTED.fullmatch(text):
        return text
    return quote(_ESCAPED.sub(r"\1", text))


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def read(overrides: list[str]) -> Choices:
    """Parse the overrides. Of two for one key, the later counts."""
    settings = Choices()
    for override in map(normalize, overrides):
        if is_for_hydra(override):
            continue
        key = key_of(override)
        value = DEFAULTS.get(key) if override.startswith("~") else _value(override)
        if key in GROUPS:
            settings.options[key] = "null" if value is None else str(value)
            continue
        section, name, *inner = key.split(".")
        for step in reversed(inner):
            value = {step: value}
        given = {f"{section}.{name}": value}
        settings.values = merge(settings.values, given, entries=bool(inner))
    return settings


def _value(override: str) -> Any:
    if is_sweep(override):
        raise InputError(
            f"{override} gives several values. Add -m to sweep over them, write [a,b] for a "
            "list, or put quotes around text with a comma: key=\"'a,b'\"."
        )
    try:
        parsed = OverridesParser.create().parse_override(f"key={override.partition('=')[2]}")
    except HydraException as error:
        raise InputError(f"{override} cannot be read: {str(error).splitlines()[0]}") from None
    return parsed.value()


def merge(lower: Values, upper: Values, entries: bool = False) -> Values:
    """Merge mappings too, but let columns and named sets replace those below them.

    Single `entries`, as in data.fields.prompt=question, are always added.
    """
    merged = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(lower.get(key), dict)
        if both and not entries and key in ("data.eval_path", "data.fields"):
            both = "path" in lower[key] and ("path" in value or set(value) == {"weight"})
        merged[key] = merge(lower[key], value) if both and value else value
    return merged
