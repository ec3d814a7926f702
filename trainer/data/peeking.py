"""What planning can learn about the data at once. It needs none, so it never waits for any."""

from contextlib import suppress
from dataclasses import replace

from trainer.config.schema import Config
from trainer.data.corpus import holds_chats, opens_quickly
from trainer.data.limits import why_rows
from trainer.data.prepare import open_data, open_held_out
from trainer.data.records.demand import needs_examples
from trainer.data.sequences import Dataset
from trainer.data.sources.paths import Source, held_out_sources, training_sources
from trainer.data.sources.splits import is_on_disk
from trainer.errors import InputError


def has_examples(config: Config, trains: bool = True) -> bool:
    """Say whether the training data, or without `trains` any held-out set, has examples.

    Large data that is not prepared is judged by its first record. Data that is missing, wrong or
    not yet downloaded counts as rows, if the loss takes those.
    """
    if why_rows(config):
        return False
    if needs_examples(config):
        return True
    with suppress(InputError, OSError):
        return any(holds_chats(source, config) for source in _sources(config, trains))
    return False


def peek_data(config: Config, vocab: int | None) -> Dataset | None:
    """Return the training data, or None if it is large and not yet prepared, missing or wrong."""
    with suppress(InputError, OSError):
        if _is_at_hand(config, trains=True):
            data = replace(config.data, eval_path=None, eval_split=None)
            return open_data(replace(config, data=data), vocab)[0]
    return None


def peek_held_out(config: Config, vocab: int | None) -> list[Dataset]:
    """Return the held-out sets, or none if they cannot all be had at once."""
    with suppress(InputError, OSError):
        if _is_at_hand(config, trains=False):
            return list(open_held_out(config, vocab).values())
    return []


def _is_at_hand(config: Config, trains: bool) -> bool:
    sources = _sources(config, trains)
    return bool(sources) and all(opens_quickly(source, config) for source in sources)


def _sources(config: Config, trains: bool) -> list[Source]:
    """Return no source if one would have to be downloaded."""
    data = config.data
    if trains or data.eval_fraction:
        return training_sources(data) if is_on_disk(data) else []
    if data.eval_split and not is_on_disk(replace(data, split=data.eval_split)):
        return []
    return [source for sources in held_out_sources(data).values() for source in sources]
