"""Says in words how the data differs from what a stored run was trained on.

What the user has changed is refused. Where the files and the keys are the run's, and only today's
reader or tokenizer gives other tokens, the run resumes at its place and says so.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.fields import Affects
from trainer.config.keys import DEFAULTS, affecting
from trainer.config.schema import Config
from trainer.data import provenance
from trainer.data.corpus import Corpus
from trainer.data.limits import document_limit, with_turns
from trainer.data.prepare import open_corpora
from trainer.data.preview import names
from trainer.data.records.demand import Demand, demand_of
from trainer.data.records.ledger import counted
from trainer.data.sources.paths import find_sources
from trainer.data.sources.side_files import is_side_file
from trainer.data.store.entries import READER_VERSION, digest_of
from trainer.errors import InputError

_DIGESTS = ("data.path", "data.tokenizer")
_FIRST_READER_OF_TURNS = 8
_NOT_EDITED = "has not been edited"
_GOES_ON = "The run goes on at its place, so this epoch may repeat or skip some sequences."


class Changes(NamedTuple):
    refusals: list[str]  # changes by the user, with which the run cannot resume
    notices: list[str]  # changes by this version, with which it does


def data_changes(
    config: Config,
    vocab: int | None,
    stored: dict[str, str],
    stored_keys: dict[str, Any],
    stored_template: str | None,
) -> Changes:
    """`stored` is the run's `Dataset.provenance`, and `stored_keys` its config's `data` section."""
    train, _ = open_corpora(config, vocab)
    now = provenance.fingerprint(config, train, config.data.shuffle)
    # A key that is newer than the run counts as having had its default.
    stored = {k: str(DEFAULTS[k]).lower() for k in affecting(config, Affects.DATA_ORDER)} | stored
    refusals = [
        f"{key} was {stored.get(key, 'absent')} and is now {value}"
        for key, value in now.items()
        if key not in (*_DIGESTS, "data.max_len") and stored.get(key) != value
    ]
    refusals += _limit_changes(config, train, stored_keys)
    tokenizer = provenance.tokenizer_of(train)
    if tokenizer and not provenance.is_same_tokenizer(stored, tokenizer):
        return Changes([*refusals, _tokenizer_change(config, stored_keys)], [])
    if stored.get("data.path") == now["data.path"]:
        return Changes(refusals, [])

    demands = stored.get("demand", str(Demand())), str(demand_of(config))
    if demands[0] != demands[1]:
        refusals.append(f"the loss read {demands[0]}, and now reads {demands[1]}")
    keys = _key_changes(config, train, stored, stored_keys, stored_template)
    chosen = [
        change.line
        for change in keys
        if not (_is_other_reader(stored) and _is_way_out(config, vocab, change))
    ]
    if "sources" in stored:
        files = _file_changes(config, train, stored, stored_keys)
    else:
        files = _unrecorded_files(config, train, stored_keys)
    refusals += chosen + files.refusals
    notices = files.notices
    if notices and _has_new_turns(config, train, stored):
        notices.append(
            "Each turn of a chat is now trained as it would be generated. To go on with one "
            "document for each chat, as the run began, add data.turns=joined."
        )
    return Changes(refusals, [] if refusals else notices)


def _has_new_turns(config: Config, train: list[Corpus], stored: dict[str, str]) -> bool:
    chats = [rows.facts for rows in provenance.packed(train)]
    is_divided = any(facts.documents > facts.chats for facts in chats)
    return is_divided and config.data.turns is None and _predates_turns(stored)


def _predates_turns(stored: dict[str, str]) -> bool:
    return int(stored.get("reader", 0)) < _FIRST_READER_OF_TURNS


def _limit_changes(config: Config, train: list[Corpus], stored_keys: dict[str, Any]) -> list[str]:
    """`data.max_len` may change as long as no chat reaches either limit."""
    data = config.data
    then = stored_keys["max_len"]
    has_followed = (then, data.max_len) == (stored_keys["seq_len"], data.seq_len)
    if then == data.max_len or has_followed or not (chats := provenance.packed(train)):
        return []
    earlier = document_limit(replace(config, data=replace(data, max_len=then)))
    limits = [limit for limit in (earlier, *(rows.limit.positions for rows in chats)) if limit]
    if max(rows.facts.uncut for rows in chats) <= min(limits) + 1:
        return []
    return [f"data.max_len was {then or 'auto'} and is now {data.max_len or 'auto'}"]


def _is_other_reader(stored: dict[str, str]) -> bool:
    return stored.get("reader") != str(READER_VERSION)


def _tokenizer_change(config: Config, stored_keys: dict[str, Any]) -> str:
    then, now = (
        name or "the default" for name in (stored_keys["tokenizer"], config.data.tokenizer)
    )
    if then != now:
        return f"data.tokenizer was {then} and is now {now}, which has other tokens"
    return f"data.tokenizer is still {now}, but that tokenizer's files have changed"


class _KeyChange(NamedTuple):
    name: str  # within `data`
    before: Any
    line: str


def _key_changes(
    config: Config,
    train: list[Corpus],
    stored: dict[str, str],
    stored_keys: dict[str, Any],
    stored_template: str | None,
) -> list[_KeyChange]:
    """Return the changed keys that turn the same files into other tokens."""
    changes = []
    for key, value in affecting(config, Affects.TOKENS).items():
        name = key.removeprefix("data.")
        before = stored_keys.get(name, DEFAULTS[key])
        if name == "turns" and not _turns_matter(config, train, stored, before):
            continue
        if before != value:
            then, now = ("unset" if v is None else v for v in (before, value))
            changes.append(_KeyChange(name, before, f"{key} was {then} and is now {now}"))
    templates = provenance.templates(config, train)
    if "templates" in stored:
        is_same = stored["templates"] == digest_of(templates)
    elif stored_template is None:  # Version 0.1.0 did not find every tokenizer's own template.
        is_same = config.data.chat_template is None
    else:
        is_same = stored_template == templates.get("default")
    # Records that the run took for text may be chats today, under the template that it had.
    is_newly_used = stored.get("templates") == digest_of({}) and (
        stored_template == templates.get("default")
    )
    if not (is_same or is_newly_used) and any(corpus.is_chat for corpus in train):
        line = "data.chat_template gives another template than the run was trained with"
        changes.append(_KeyChange("chat_template", stored_template, line))
    return changes


def _turns_matter(
    config: Config, train: list[Corpus], stored: dict[str, str], before: str | None
) -> bool:
    """A run that is older than `data.turns` may go on with either value."""
    if _predates_turns(stored):
        return False
    then = with_turns(replace(config, data=replace(config.data, turns=before)))
    return then.turns != with_turns(config).turns and any(corpus.is_chat for corpus in train)


def _is_way_out(config: Config, vocab: int | None, change: _KeyChange) -> bool:
    """Say whether the key had to change, because today's reader refuses the run's own value."""
    data = replace(config.data, **{change.name: change.before})
    try:
        open_corpora(replace(config, data=data), vocab)
    except InputError:
        return True
    return False


def _file_changes(
    config: Config, train: list[Corpus], stored: dict[str, str], stored_keys: dict[str, Any]
) -> Changes:
    then = json.loads(stored["sources"])
    now = provenance.sources(train)
    if len(then) != len(now):
        return Changes([f"data.path had {counted(len(then), 'source')} and now has {len(now)}"], [])
    changes = Changes([], [])
    shares = [", ".join(source["share"] for source in sources) for sources in (then, now)]
    if shares[0] != shares[1]:
        changes.refusals.append(
            f"the shares of the sources in data.path were {shares[0]} and are now {shares[1]}"
        )
    for old, new, corpus in zip(then, now, train, strict=True):
        if old["digest"] == new["digest"]:
            continue
        sizes = f"It had {old['tokens']:,} tokens and now has {new['tokens']:,}"
        if old["tokens"] == new["tokens"]:
            sizes = f"It still has {counted(new['tokens'], 'token')}"
        sameness = _NOT_EDITED if old["content"] == new["content"] else None
        if not sameness and _is_other_reader(stored):
            sameness = _sameness(old, new, corpus)
        if sameness:
            changes.notices.append(
                f"{corpus.source.name} {sameness}, but this version reads it differently from "
                f"the one that started the run. {sizes}. {_GOES_ON}"
            )
            continue
        where = _where(config, stored_keys) if len(now) == 1 else corpus.source.name
        line = f"{where} holds other data: {_edits(old, new)}. {sizes}"
        for folder in corpus.source.left_out.folders:
            line += f". To read the folder and not the Megatron prefix, write {folder}/"
        changes.refusals.append(line)
    return changes


def _sameness(old: dict[str, Any], new: dict[str, Any], corpus: Corpus) -> str | None:
    """Say how far the files are known to be the run's, or return None if they are not. An earlier
    version may have read side files with them, or a cache in place of a Megatron prefix."""
    left_out = corpus.source.left_out
    if not old["files"]:  # too many to be listed
        fits = 0 < old["count"] - new["count"] <= len(left_out.side_files)
        return "has as many files as it had, side files apart" if fits else None
    side_names = {file.name for file in left_out.side_files}
    data = [f for f in old["files"] if f[0] not in side_names and not is_side_file(Path(f[0]))]
    if not data and left_out.folders:
        return "gave the run only the cache beside its Megatron prefix"
    if data != new["files"]:
        return None
    files = _find_again(old["files"], [*corpus.source.files, *left_out.side_files])
    if files is None:  # The other tool has cleared its cache.
        return "has files of the same names and sizes, side files apart"
    with suppress(InputError):
        if provenance.earlier_content(files, not corpus.entry) == old["content"]:
            return _NOT_EDITED
    return None


def _find_again(listed: list[list[Any]], files: list[Path]) -> list[Path] | None:
    """Return the files of these names and sizes, in the order listed, if all are there."""
    places = defaultdict(list)
    for file in reversed(files):
        places[file.name, file.stat().st_size].append(file)
    try:
        return [places[name, size].pop() for name, size in listed]
    except IndexError:
        return None


def _unrecorded_files(config: Config, train: list[Corpus], stored_keys: dict[str, Any]) -> Changes:
    """Version 0.1.0 stored only a digest of the tokens, so only the keys can be compared."""
    where = _where(config, stored_keys)
    size = counted(sum(source["tokens"] for source in provenance.sources(train)), "token")
    if config.data.dataset or not _is_same_place(stored_keys["path"], config.data.path):
        return Changes([f"{where} holds other data than the run was trained on ({size} now)"], [])
    notice = (
        f"{where} gives other tokens than the run was trained on ({size} now), perhaps because "
        "this version reads it differently. The run recorded no files, so they could not be "
        f"checked for edits. {_GOES_ON}"
    )
    return Changes([], [notice])


def _is_same_place(then: Any, now: Any) -> bool:
    """Paths are stored whole, so data that has moved with its run keeps only its name."""
    if then == now:
        return True
    try:
        find_sources("data.path", then)
    except InputError:
        return bool(_last_names(then) == _last_names(now))
    return False


def _last_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_last_names(entry) for entry in value]
    if isinstance(value, dict):
        return value | {"path": _last_names(value["path"])}
    return value and Path(value).name


def _where(config: Config, stored_keys: dict[str, Any]) -> str:
    """Name the training data as the subject of a sentence, and say so if it has moved."""
    old_key, old_path = _origin(stored_keys)
    key, path = _origin(vars(config.data))
    if old_key != key:
        return f"the data was {old_key}={old_path} and is now {key}={path}, which"
    if old_path != path:
        return f"{key} was {old_path} and is now {path}, which"
    return f"{key}={path}"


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
