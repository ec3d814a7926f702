"""Reads records that hold `input_ids`, with the labels or masks that say which are trained on."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.records.fields import BadRecord, brief, parsed, plain
from trainer.data.sequences import IGNORED

IDS = "input_ids"
_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")
TARGETS = ("labels", *_MASKS)
_LAYOUT = ("attention_mask", "position_ids", "seq_lengths")
_MASK_ENDINGS = ("mask", "masks", "weights", "loss_scale")
_HARMLESS = ("attention_mask", "special_tokens_mask")
_MOST_IDS = 1 << 32

Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tokens:
    """One document of a pre-tokenized record."""

    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_] | None  # None if the record has no labels and no mask
    margins: tuple[int, int] = (0, 0)  # how many of the record's ids lie before it, and after it

    def with_mask(self) -> "Tokens":
        """Return the document with all its tokens trained on, unless it has a mask."""
        mask = np.ones(len(self.ids), bool) if self.trained is None else self.trained
        return Tokens(self.ids, mask, self.margins)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tokens):
            return NotImplemented
        same_targets = np.array_equal(np.asarray(self.trained), np.asarray(other.trained))
        return same_targets and np.array_equal(self.ids, other.ids)


def is_token_field(name: str) -> bool:
    return name in (IDS, *TARGETS, *_LAYOUT) or name.endswith(_MASK_ENDINGS)


def is_list(value: Any) -> bool:
    """Whether a field holds a value for each token, and not a class or a record's flag."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def has_targets(fields: dict[str, Any]) -> bool:
    return any(is_list(fields.get(name)) for name in TARGETS)


def refuse_targets_without_ids(fields: dict[str, Any]) -> None:
    """A text's `labels` may also be a list of classes, which has no -100."""
    for name in filter(fields.get, TARGETS):
        if is_list(fields[name]) and (name != "labels" or str(IGNORED) in str(fields[name])):
            raise BadRecord(
                f"the field {name!r} marks tokens, but the record has no {IDS!r}. Write the "
                "tokens under that name. To train on all of the text, add: data.format=text"
            )


def refuse_empty_targets(columns: Collection[str], fields: dict[str, Any]) -> None:
    """An empty cell where the targets belong must not mean that every token is trained on."""
    for name in () if has_targets(fields) else TARGETS:
        if name in columns and fields.get(name, "") == "":
            raise BadRecord(
                f"the field {name!r} is empty, so it is not clear which tokens are trained on. "
                "Fill it, or remove it to train on all of them."
            )


def documents(fields: dict[str, Any]) -> list[Tokens]:
    """Return the record's documents, without their padding. Most records hold one."""
    ids = _numbers(fields, IDS, None)
    if len(ids) and not 0 <= ids.min() <= ids.max() < _MOST_IDS:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise BadRecord(f"the field {IDS!r} holds {wrong}, which is no token. Mend the record.")
    trained = _trained(fields, ids)
    return [
        Tokens(
            ids[first:end].astype(np.uint32),
            None if trained is None else trained[first:end],
            (first, len(ids) - end),
        )
        for first, end in _extents(fields, len(ids))
    ]


def _numbers(fields: dict[str, Any], name: str, length: int | None) -> Numbers:
    value = parsed(fields[name], name)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # A tokenizer that returns tensors gives a batch of one.
    try:
        array = np.array(value)
    except ValueError:  # lists of several lengths
        array = np.array(None)
    is_whole = array.dtype.kind in "bi" or (
        array.dtype.kind == "f"
        and bool(np.all((abs(array) < _MOST_IDS) & (array == array.round())))
    )
    if array.ndim != 1 or not is_whole:
        raise BadRecord(
            f"the field {name!r} holds {brief(value)}, not a list of whole numbers. "
            "Mend the record."
        )
    if length is not None and len(array) != length:
        raise BadRecord(
            f"the field {name!r} has a length of {len(array):,}, and {IDS!r} of {length:,}. "
            "Write one value for each token."
        )
    return array.astype(np.int64)


def _trained(fields: dict[str, Any], ids: Numbers) -> NDArray[np.bool_] | None:
    """A token is trained on if the labels and every mask say so."""
    _refuse_other_masks(fields)
    if not has_targets(fields):
        return None
    trained = np.ones(len(ids), bool)
    for name in _MASKS:
        if is_list(fields.get(name)):
            mask = _numbers(fields, name, len(ids))
            if np.any((mask != 0) & (mask != 1)):
                raise BadRecord(
                    f"the field {name!r} holds {brief(fields[name])}, but a token is either "
                    "trained on or not. Write 1 or 0 for each."
                )
            trained &= mask == 1
    if is_list(fields.get("labels")):
        labels = _numbers(fields, "labels", len(ids))
        trained &= labels != IGNORED
        if len(wrong := np.flatnonzero(trained & (labels != ids))):
            raise BadRecord(
                f"token number {wrong[0] + 1:,} has the id {ids[wrong[0]]} and the label "
                f"{labels[wrong[0]]}, but each of the 'labels' is its own token's id, or "
                f"{IGNORED}. Do not shift them: Stagewise does that, as transformers does."
            )
    return trained


def _refuse_other_masks(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        is_known = plain(name) in (*_MASKS, *_HARMLESS)
        if name.endswith(_MASK_ENDINGS) and not is_known and is_list(value):
            raise BadRecord(
                f"the field {name!r} is a mask of no known meaning. If its 1 marks a token to "
                "train on, rename it to 'loss_mask'. Otherwise remove it."
            )


def _extents(fields: dict[str, Any], length: int) -> list[tuple[int, int]]:
    """Tools that pack documents restart `position_ids`, list `seq_lengths`, or number the
    documents in `attention_mask`."""
    is_start = np.zeros(length + 1, bool)
    is_start[[0, length]] = True
    attended = np.ones(length, np.int64)
    if is_list(fields.get("attention_mask")):
        attended = _numbers(fields, "attention_mask", length)
        if np.any(np.diff(np.flatnonzero(attended)) > 1):
            raise BadRecord(
                "the field 'attention_mask' has a 0 between tokens, but only padding at either "
                "end can be left out. Remove those tokens, or write 1 for them."
            )
        is_start[1:length] = attended[1:] != attended[:-1]
    if is_list(fields.get("seq_lengths")):
        lengths = _numbers(fields, "seq_lengths", None)
        if np.any((lengths < 0) | (lengths > length)) or lengths.sum() != length:
            raise BadRecord(
                f"the field 'seq_lengths' holds {brief(fields['seq_lengths'])}, which does not "
                f"add up to the {length:,} tokens of {IDS!r}. Mend the record."
            )
        is_start[np.cumsum(lengths)] = True
    if is_list(fields.get("position_ids")):
        positions = _numbers(fields, "position_ids", length)
        is_start[:length] |= positions == 0
        if np.any((np.diff(positions) != 1) & ~is_start[1:length] & (attended[1:] != 0)):
            raise BadRecord(
                f"the field 'position_ids' holds {brief(fields['position_ids'])}, but positions "
                "count up by one within a document. Mend or remove the field."
            )
    edges = np.flatnonzero(is_start).tolist()
    return [(first, end) for first, end in pairwise(edges) if attended[first]]
