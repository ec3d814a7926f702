"""Says in words how the data differs from what a stored run was trained on."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.fields import Affects
from trainer.config.keys import DEFAULTS, affecting
from trainer.config.schema import Config
from trainer.data import provenance
from trainer.data.corpus import Corpus
from trainer.data.ledger import counted
from trainer.data.prepare import open_corpora
from trainer.data.preview import names
from trainer.data.stored import digest_of
from trainer.errors import InputError

_DIGESTS = ("data.path", "data.tokenizer")


class Changes(NamedTuple):
    refusals: list[str]  # changes by the user, with which the run cannot resume
    notices: list[str]  # changes by a correction, with which it does


def data_changes(
    config: Config,
    vocab: int | None,
    stored: dict[str, str],
    stored_keys: dict[str, Any],
    stored_template: str | None,
) -> Changes:
    """`stored` is the run's `Dataset.provenance`, and `stored_keys` its config's `data` section."""
    train, held_out = open_corpora(config, vocab)
    now = provenance.fingerprint(config, train, config.data.shuffle)
    # A key that is newer than the run counts as having had its default.
    stored = {k: str(DEFAULTS[k]).lower() for k in affecting(config, Affects.DATA_ORDER)} | stored
    refusals = [
        f"{key} was {stored.get(key, 'absent')} and is now {value}"
        for key, value in now.items()
        if key not in _DIGESTS and stored.get(key) != value
    ]
    is_same, notices = stored.get("data.path") == now["data.path"], []
    # Version 0.1.0 stored only a digest of the tokens, so the files are read again as it read them.
    if "reader" not in stored and (held_out or not is_same):
        with suppress(InputError):  # Files that it could not read are not the run's.
            train_then, held_out_then = open_corpora(config, vocab, corrected=False)
            then = provenance.fingerprint(config, train_then, config.data.shuffle)
            if not is_same and stored.get("data.path") == then["data.path"]:
                is_same = True
                notices += _corrections(train_then, train, "Training goes on")
            for name, corpora in held_out.items():
                effect = "eval/loss is from now on measured"
                notices += _corrections(held_out_then[name], corpora, effect)
    if stored.get("data.tokenizer") != now["data.tokenizer"] and "none" not in (
        stored.get("data.tokenizer"),
        now["data.tokenizer"],
    ):
        refusals.append(_tokenizer_change(config, stored_keys))
    elif not is_same:
        keys = _key_changes(config, train, stored, stored_keys, stored_template)
        refusals += keys + _file_changes(config, train, stored, stored_keys, bool(keys))
    return Changes(refusals, [] if refusals else notices)


def _corrections(then: list[Corpus], now: list[Corpus], effect: str) -> list[str]:
    lines = []
    for old, new in zip(then, now, strict=True):
        if old.digest == new.digest:
            continue
        causes = list(new.facts.corrections) if new.facts else []
        kept = set(new.source.files)
        if gone := [file for file in old.source.files if file not in kept]:
            causes.insert(
                0, f"other splits and links to the same files ({names(gone)}) are left out"
            )
        before, after = (source["tokens"] for source in provenance.sources([old, new]))
        lines.append(
            f"{new.source.name} has not been edited, but this version reads it differently from "
            f"the one that started the run: {'; '.join(causes) or 'more of its chats is read'}. "
            f"That gave {before:,} tokens and now gives {after:,}. {effect} on the corrected data."
        )
    return lines


def _tokenizer_change(config: Config, stored_keys: dict[str, Any]) -> str:
    then, now = (
        name or "the default" for name in (stored_keys["tokenizer"], config.data.tokenizer)
    )
    if then != now:
        return f"data.tokenizer was {then} and is now {now}, which has other tokens"
    return f"data.tokenizer is still {now}, but that tokenizer's files have changed"


def _key_changes(
    config: Config,
    train: list[Corpus],
    stored: dict[str, str],
    stored_keys: dict[str, Any],
    stored_template: str | None,
) -> list[str]:
    """Describe the changed keys that turn the same files into other tokens."""
    lines = []
    for key, value in affecting(config, Affects.TOKENS).items():
        before = stored_keys.get(key.removeprefix("data."), DEFAULTS[key])
        if before != value:
            then, now = ("unset" if v is None else v for v in (before, value))
            lines.append(f"{key} was {then} and is now {now}")
    templates = provenance.templates(config, train)
    if "templates" in stored:
        is_same = stored["templates"] == digest_of(templates)
    else:
        is_same = stored_template == templates.get("default")
    if not is_same and any(corpus.is_chat for corpus in train):
        lines.append("data.chat_template gives another template than the run was trained with")
    return lines


def _file_changes(
    config: Config,
    train: list[Corpus],
    stored: dict[str, str],
    stored_keys: dict[str, Any],
    is_explained: bool,
) -> list[str]:
    """`is_explained` says that a changed key accounts for other tokens."""
    (old_key, old_path), (key, path) = _origin(stored_keys), _origin(vars(config.data))
    moved, where = (old_key, old_path) != (key, path), f"{key}={path}"
    if old_key != key:
        where = f"the data was {old_key}={old_path} and is now {where}, which"
    elif moved:
        where = f"{key} was {old_path} and is now {path}, which"
    now = provenance.sources(train)
    if "sources" not in stored:
        size = counted(sum(source["tokens"] for source in now), "token")
        line = f"{where} holds other data than the run was trained on ({size} now)"
        return [line] if moved or not is_explained else []
    then = json.loads(stored["sources"])
    if len(then) != len(now):
        return [f"data.path had {counted(len(then), 'source')} and now has {len(now)}"]
    lines = []
    shares = [", ".join(source["share"] for source in sources) for sources in (then, now)]
    if shares[0] != shares[1]:
        lines.append(
            f"the shares of the sources in data.path were {shares[0]} and are now {shares[1]}"
        )
    for old, new, corpus in zip(then, now, train, strict=True):
        if old["digest"] != new["digest"] and (
            old["content"] != new["content"] or not is_explained
        ):
            lines.append(
                f"{where if len(now) == 1 else corpus.source.name} holds other data: "
                f"{_edits(old, new)}. It had {old['tokens']:,} tokens and now has {new['tokens']:,}"
            )
    return lines


def _origin(keys: dict[str, Any]) -> tuple[str, Any]:
    """Return the key that names the training data, and its value."""
    if not keys.get("dataset"):
        return "data.path", keys["path"] or "the sample"
    parts = (f" data.{name}={keys[name]}" for name in ("subset", "split") if keys.get(name))
    return "data.dataset", keys["dataset"] + "".join(parts)


def _edits(old: dict[str, Any], new: dict[str, Any]) -> str:
    then, now = (Counter(map(tuple, source["files"])) for source in (old, new))
    lost, gained = ({Path(name) for name, _ in files} for files in (then - now, now - then))
    changes = {"changed in size": lost & gained, "gone": lost - gained, "new": gained - lost}
    if then and now and (lost or gained):
        return "; ".join(f"{what}: {names(sorted(f))}" for what, f in changes.items() if f)
    if old["count"] != new["count"]:
        return f"it had {counted(old['count'], 'file')} and now has {new['count']:,}"
    return "the content or the order of its files has changed"
