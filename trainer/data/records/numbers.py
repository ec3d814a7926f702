"""Reads the numbers of a record that a loss gets: one for a document, or one for each token."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trainer.data.documents import Document
from trainer.data.records.fields import BadRecord, brief, parsed, plain
from trainer.data.records.flags import truth
from trainer.data.records.ledger import counted
from trainer.data.records.pretokenized import Tokens, is_list
from trainer.errors import InputError

Values = dict[str, float | list[float]]  # by column. A list has a value for each trained token

_LARGEST = float(np.finfo(np.float32).max)


class Origin(NamedTuple):
    """Where a record stands, for what is found only after the reader has passed it."""

    file: int  # in the source
    place: str
    lead: str  # how an error about it starts

    def error(self, message: object) -> InputError:
        return InputError(f"{self.lead}{message}")


def number(value: Any, name: str) -> float:
    """True and false count as 1 and 0."""
    found = _as_float(value)
    if math.isnan(found) and isinstance(value, str) and truth(value) is not None:
        return float(bool(truth(value)))
    if not abs(found) <= _LARGEST:
        raise BadRecord(
            f"the field {name!r} holds {brief(value)}, not a finite number. Write one such as "
            "-1250.5, with a decimal point and no other sign, or remove the record."
        )
    return found


def listed(value: Any, name: str) -> list[Any]:
    found = parsed(value, name) if is_list(value) else value
    if not isinstance(found, list):
        raise BadRecord(f"the field {name!r} holds {brief(value)}, not a list. Mend the record.")
    return found


def token_values(value: Any, name: str, tokens: Tokens | None) -> list[float]:
    """Return a value for each trained token. Beside `input_ids`, the record may also have one for
    every id, or for every id from the first trained one on."""
    values = listed(value, name)
    if tokens is not None and tokens.trained is not None:
        before, after = tokens.margins
        targets = np.flatnonzero(tokens.trained[1:]) + 1
        end = len(tokens.ids) + after
        if len(targets) and len(values) in (before + end, end - targets[0]):
            values = [values[index] for index in (targets - end).tolist()]
    with suppress(ValueError, TypeError, OverflowError):
        array = np.array(values, np.float64)
        if array.ndim == 1 and np.all(abs(array) <= _LARGEST):
            return list(array.tolist())
    return [number(one, name) for one in values]


def values_of(fields: dict[str, Any], names: Iterable[str], tokens: Tokens | None) -> Values:
    """Return the fields that `loss.columns` names."""
    values: Values = {}
    for name in names:
        value = column(fields, name)
        values[name] = token_values(value, name, tokens) if is_list(value) else number(value, name)
    return values


def column(fields: dict[str, Any], name: str) -> Any:
    for key in (name, plain(name)):
        if key in fields:
            return fields[key]
    raise BadRecord(
        f"the record has no field {name!r}, which loss.columns names. Its fields are: "
        f"{', '.join(map(brief, list(fields)[:20]))}. Mend the record, or loss.columns."
    )


def check_counts(
    values: Values, documents: Sequence[Document], origin: Origin, hints: dict[str, str]
) -> None:
    """Refuse a list that does not have a value for each trained token of these documents."""
    for name, value in values.items():
        if not isinstance(value, list):
            continue
        count = sum(int(document.trained[1:].sum()) for document in documents)
        if len(value) != count:
            raise origin.error(
                f"the field {name!r} has {counted(len(value), 'value')} for "
                f"{counted(count, 'trained token')}. {hints.get(name, 'Write one for each.')}"
            )


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan
