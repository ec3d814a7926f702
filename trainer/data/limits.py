"""How a run takes its chats: as examples or in rows, and up to which length."""

from dataclasses import replace
from typing import NamedTuple

from trainer.config.length import stated_length
from trainer.config.schema import Config, DataConfig
from trainer.errors import InputError
from trainer.hub.config import context_length
from trainer.hub.files import read_settings, source_name, text_settings
from trainer.models.backends import configured_backend
from trainer.models.family import family_names, family_of


class Limit(NamedTuple):
    """The most positions in a document, which may have one more token as its last label."""

    positions: int | None
    truncates: bool  # otherwise a longer example is left out whole
    in_rows: bool
    can_cut: bool = True  # whether a limit that the user gives would truncate


def why_rows(config: Config) -> str | None:
    """Name the setting under which chats lie in rows of `data.seq_len` tokens, if there is one."""
    backend = configured_backend(config.model)
    if not backend.supports_trees:
        return f"model={backend.name}"
    return None if config.data.document_mask else "data.document_mask=false"


def with_turns(config: Config) -> DataConfig:
    """Settle `data.turns`. Rows share no prefixes, so there a chat is one document by default."""
    default = "joined" if why_rows(config) else "each"
    return replace(config.data, turns=config.data.turns or default)


def limit_of(config: Config) -> Limit:
    data = config.data
    cause = why_rows(config)
    if cause and (data.max_len or 0) > data.seq_len:
        raise InputError(
            f"data.max_len={data.max_len} is more than data.seq_len={data.seq_len}, but with "
            f"{cause} each chat must fit in one sequence. Use data.seq_len={data.max_len}."
        )
    positions = document_limit(config)
    if cause:
        positions = min(positions or data.seq_len, data.seq_len)
    return Limit(positions, data.max_len is not None, cause is not None)


def limit_name(config: Config) -> str:
    """Name what limits a document, for a message."""
    data = config.data
    limit = limit_of(config)
    if limit.positions == data.seq_len and (limit.truncates or limit.in_rows):
        return f"data.seq_len={data.seq_len}"
    if limit.truncates:
        return f"data.max_len={data.max_len}"
    return f"the model's context of {limit.positions:,} tokens"


def way_to_keep(config: Config, needed: int, can_cut: bool) -> str:
    """Say how to keep the chats that the limit cuts. The longest takes `needed` positions."""
    data = config.data
    context = model_context(config)
    if context and needed > context:
        if can_cut and data.max_len is None and limit_of(config).positions == context:
            return f"To train on their first tokens, use data.max_len={context}."
        if why_rows(config) and data.seq_len < context:
            return f"To keep more, use data.seq_len={context}, which is the model's context."
        if data.max_len and data.max_len < context:
            return f"To keep more, use data.max_len={context}, which is the model's context."
        return f"{'Split' if can_cut else 'Shorten'} them, or use a model with a longer context."
    if not (cause := why_rows(config)):
        return f"To keep them whole, use data.max_len={needed} or more."
    length = max(needed, data.seq_len)
    limit = "" if data.max_len in (None, data.seq_len) else f" data.max_len={length}"
    return (
        f"With {cause}, a chat must fit in a sequence. "
        f"To keep them whole, use data.seq_len={length}{limit}."
    )


def document_limit(config: Config) -> int | None:
    """Return `data.max_len`, or else the model's context. None means that there is no limit."""
    return config.data.max_len or model_context(config)


def model_context(config: Config) -> int | None:
    """A model that Stagewise builds has no context but its learned positions, if it has those."""
    model = config.model
    if not source_name(model):
        family = str(model.family).lower()
        learned = family in family_names() and family_of(family).defaults.get("n_positions")
        return max(learned, stated_length(config.data)[1]) if learned else None
    context = context_length(model)
    settings = text_settings(read_settings(model))
    rope = settings.get("rope_parameters") or settings.get("rope_scaling")
    if not (context and isinstance(rope, dict)):
        return context
    # These two stretch the context, whether or not max_position_embeddings has been raised.
    if rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic"):
        original = rope.get("original_max_position_embeddings") or context
        return max(context, int(original * (rope.get("factor") or 1)))
    return context
