"""Recognises secrets, and removes them from text and from trees of config values.

A secret is first recognised by the name that it stands under. From then on its value is known, so
it is also removed where it appears without that name, as in the message of an exception.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

REDACTED = "<redacted>"
_DISTINCTIVE_CHARS = 8  # a secret this long is also removed from inside a longer word
_SHORTEST_CHARS = 4  # a shorter one would match too much, so it is removed only beside its name

_ALWAYS_SECRET = re.compile(
    r".*(?:(?:api|access|private|auth|license|account|signing|encryption|wandb|openai|anthropic"
    r"|azure|aws|hf|hub)[_-]?key|secrets?(?:[_-]?key)?|passw(?:or)?d|passphrase|credentials?)"
    r"|(?:.*[_-])?(?:auth|authorization|bearer|cookie)|.+[_-]pwd|(?-i:[A-Z\d_]+_(?:KEY|PASS))",
    re.IGNORECASE,
)
_TOKEN = re.compile(
    r"(?!.*(?:bos|eos|pad|unk|sep|cls|mask)_token)(?:.*[_-]|access|auth|api|hf)?token",
    re.IGNORECASE,
)
# These stand beside a password, and removing a user's name would spoil every path under /home.
_PUBLIC = re.compile(r"user(?:_?name)?|login|name|host|port|url|type|method|region", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"-?\d{1,6}(?:\.\d+)?(?:e[+-]?\d+)?")  # a token's id, or a rate
_ANY_KEY = re.compile(r"(?:.*[_-])?key", re.IGNORECASE)  # most of these name a column
# A generated key has a long run of letters and digits, which a path or a dated name lacks.
_RANDOM = re.compile(r"(?=(?:.*\d){2})(?=.*[A-Za-z\d]{12})[\w+/=-]{16,}")
# These say where a secret is kept, or that there is none.
_NO_SECRET = re.compile(rf"\$[{{(A-Za-z_].*|--.*|{REDACTED}.*|true|false|null|none|", re.I | re.S)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")

_NAME_IN_TEXT = re.compile(
    r"""(?<![\w/-])(?:(--[\w-]+)[ \t]+|([\w-]+)=|(?!(?<=\ )token:)([\w-]+)["']?:[ \t]*)"""
)
_VALUE_IN_TEXT = re.compile(
    r"""(?:(?i:bearer|basic|token)\ )?(?:"([^"\n]*)"|'([^'\n]*)'|([^\s;,&]{0,4096}[^\s;,&"'}\]]))"""
)
_NEXT_SWEPT_VALUE = re.compile(r",(?![\w.-]+=)")  # as in password=a,b
_SECRET_BY_FORM = re.compile(
    r"""wandb\ login\ (?:--\w+\ )*(?P<login>[^\s;&]+)
      | \b(?:Bearer\ +|bearer\ +(?=\S*\d))(?P<bearer>[\w.~+/=-]+)
      | (?:://[^/\s:@]+:|https?://(?![^/\s@]*:))(?P<url>[^/\s@]+)(?=@)
      | \s(?:-u|--user)\ ["']?[^\s:]+:(?P<user>[^\s"']+)
      | \b(?P<issued>(?:hf|gh[pousr])_[A-Za-z\d]{30,}|sk-(?=[\w-]*\d)[\w-]{32,}|AKIA[A-Z\d]{16})""",
    re.VERBOSE,
)

_learned: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether this value, under this name, is a password, an access token or an API key."""
    if _ALWAYS_SECRET.fullmatch(name):
        return True
    if _TOKEN.fullmatch(name):
        return not _PLAIN_NUMBER.fullmatch(value)
    return bool(_ANY_KEY.fullmatch(name) and _RANDOM.fullmatch(value))


def learn(tree: Any) -> None:
    """Remember the secrets in a value or a tree of values, for as long as this process lives."""
    found: list[str] = []
    _masked(tree, "", found)
    for secret in found:
        if not _SPECIAL_TOKEN.fullmatch(secret):
            _learned.update((secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]))


def masked(tree: Any) -> Any:
    """A copy of a tree of values, in which the secrets that its names reveal are replaced."""
    return _masked(tree, "", [])


def redacted(text: str) -> str:
    """The text without known secrets, and without anything that is written like one."""
    return _without_named(without_known(text), [])


def without_known(text: str) -> str:
    """The text without the secrets that were learned or that the environment holds."""
    return _without((*_learned, *_in_environment()), text)


def without_variables(text: str) -> str:
    """The text without the secrets that the environment holds."""
    return _without(_in_environment(), text)


def _without(secrets: Iterable[str], text: str) -> str:
    whole_word = r"(?<![\w<])(?<!\d\.){}(?!\w|\.\d)"
    patterns = [
        ("{}" if len(secret) >= _DISTINCTIVE_CHARS else whole_word).format(re.escape(secret))
        for secret in sorted(secrets, key=len, reverse=True)
        if len(secret) >= _SHORTEST_CHARS and secret in text
    ]
    return re.sub("|".join(patterns), REDACTED, text) if patterns else text


def _in_environment() -> Iterator[str]:
    return (value for name, value in list(os.environ.items()) if _is_secret_variable(name, value))


@lru_cache(maxsize=4096)
def _is_secret_variable(name: str, value: str) -> bool:
    return len(value) >= _DISTINCTIVE_CHARS and is_secret(name, value) and not os.path.exists(value)


def _masked(value: Any, name: str, found: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, _name_of(str(key), name), found) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, found) for item in value]
    if value is None or isinstance(value, bool) or value in ("", REDACTED):
        return value
    rest = _without_named(value, found) if isinstance(value, str) else value
    if not is_secret(name, str(value)):
        return rest
    if str(value).lower() not in ("true", "false", "null", "none", "auto"):
        found.append(str(value))
    return REDACTED


def _name_of(key: str, parent: str) -> str:
    """What stands under `auth` or `credentials` counts as having that name."""
    inherits = _ALWAYS_SECRET.fullmatch(parent) and not _PUBLIC.fullmatch(key)
    return parent if inherits else key.rpartition(".")[2]


def _without_named(text: str, found: list[str]) -> str:
    pieces = []
    done = 0
    for start, end in sorted(_secret_spans(text)):
        if start >= done:
            pieces += [text[done:start], REDACTED]
            found.append(text[start:end])
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    values = list(_SECRET_BY_FORM.finditer(text))
    for named in _NAME_IN_TEXT.finditer(text):
        name = named[named.lastindex or 0]
        if not (is_secret(name, "") or _ANY_KEY.fullmatch(name)):
            continue
        value = _VALUE_IN_TEXT.match(text, named.end())
        while value and is_secret(name, value[value.lastindex or 0]):
            values.append(value)
            swept = named[0].endswith("=") and _NEXT_SWEPT_VALUE.match(text, value.end())
            value = _VALUE_IN_TEXT.match(text, swept.end()) if swept else None
    for value in values:
        group = value.lastindex or 0
        if not _NO_SECRET.fullmatch(value[group]):
            yield value.span(group)
