"""What planning can learn about the data at once. It needs none, so it never waits for any."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainer.config.cache import cache_dir
from trainer.config.schema import Config
from trainer.data.corpus import holds_chats, opens_quickly
from trainer.data.limits import why_rows
from trainer.data.prepare import open_data, open_held_out
from trainer.data.sequences import Dataset
from trainer.data.sources.paths import Source, held_out_sources, training_sources
from trainer.data.sources.splits import is_on_disk
from trainer.data.store import cache
from trainer.errors import InputError

_MOST_ANSWERS = 32
_WATCHED_FILES = 16  # of each source, so that asking again costs little for a large folder

_Value = TypeVar("_Value")


class _Answer(NamedTuple):
    value: Any
    files: list[Path]
    stamps: object


# The planner asks again for every layout that it tries.
_answers: dict[str, _Answer] = {}


def has_examples(config: Config, trains: bool = True) -> bool:
    """Say whether the training data, or without `trains` any held-out set, has examples.

    Large data that is not prepared is judged by its first record. Data that is missing, wrong or
    not yet downloaded counts as rows.
    """

    def find(sources: list[Source]) -> bool:
        return any(holds_chats(source, config) for source in sources)

    return not why_rows(config) and bool(_ask("examples", config, trains, find))


def peek_data(config: Config, vocab: int | None) -> Dataset | None:
    """Return the training data, or None if it is large and not yet prepared, missing or wrong."""

    def find(sources: list[Source]) -> Dataset | None:
        if not all(opens_quickly(source, config) for source in sources):
            return None
        data = replace(config.data, eval_path=None, eval_split=None)
        return open_data(replace(config, data=data), vocab)[0]

    return _ask(("training", vocab), config, True, find)


def peek_held_out(config: Config, vocab: int | None) -> list[Dataset]:
    """Return the held-out sets, or none if they cannot all be had at once."""

    def find(sources: list[Source]) -> list[Dataset]:
        is_quick = all(opens_quickly(source, config) for source in sources)
        return list(open_held_out(config, vocab).values()) if is_quick else []

    return _ask(("held out", vocab), config, False, find) or []


def forget() -> None:
    """Call this once the data is prepared, since more of it can then be had at once."""
    _answers.clear()


def _ask(
    question: object, config: Config, trains: bool, find: Callable[[list[Source]], _Value]
) -> _Value | None:
    key = repr((question, trains, config.data, config.model, config.train.seed, cache_dir()))
    with suppress(InputError, OSError):
        answer = _answers.get(key)
        if not answer or answer.stamps != cache.stamps(answer.files):
            if not (sources := _sources(config, trains)):
                return None
            files = [file for source in sources for file in source.files[:_WATCHED_FILES]]
            if len(_answers) == _MOST_ANSWERS:
                _answers.clear()
            answer = _answers[key] = _Answer(find(sources), files, cache.stamps(files))
        value: _Value = answer.value
        return value
    return None


def _sources(config: Config, trains: bool) -> list[Source]:
    """Return no source if one would have to be downloaded."""
    data = config.data
    if trains or data.eval_fraction:
        return training_sources(data) if is_on_disk(data) else []
    if data.eval_split and not is_on_disk(replace(data, split=data.eval_split)):
        return []
    return [source for sources in held_out_sources(data).values() for source in sources]
