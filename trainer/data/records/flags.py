"""The fields that say whether a record, a turn or a part of a turn is to be learned."""

from typing import Any

from trainer.data.records.fields import BadRecord, brief, plain

TRAIN_FLAGS = ("weight", "train", "training", "loss", "loss_mask", "loss_scale")
MASK_FLAGS = ("mask", "masked")
VERDICTS = ("label", "kto_tag")
_FLAGS = frozenset((*TRAIN_FLAGS, *MASK_FLAGS, *VERDICTS))
REWARDS = ("reward", "rewards", "advantage", "advantages")
MEDIA = (
    *("image", "images", "image_url", "image_urls", "image_path", "image_paths", "pixel_values"),
    *("video", "videos", "audio", "audios"),
)
# A spreadsheet writes its booleans in the user's language.
_TRUE = ("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda", "истина")
_FALSE = ("false", "falsch", "faux", "falso", "onwaar", "fałsz", "ложь")
_TRUTH = dict.fromkeys((*_TRUE, "yes", "y", "t", "1", "1.0"), True)
_TRUTH |= dict.fromkeys((*_FALSE, "no", "n", "f", "0", "0.0"), False)


class UnclearWeight(BadRecord):
    """A field of a record may or may not be meant as its weight."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field  # None if its value could not serve as a weight


def is_wanted(fields: dict[str, Any], masks: tuple[str, ...] = MASK_FLAGS) -> bool | None:
    """Return False if any flag forbids training, True if one asks for it, and otherwise None."""
    if fields.keys().isdisjoint(_FLAGS):
        return None
    label = plain(str(fields.get("label")))
    if label in _FALSE or truth(fields.get("kto_tag")) is False:
        return False
    wanted = None
    for name in (*TRAIN_FLAGS, *masks):
        if fields.get(name, "") == "":  # as an empty cell is
            continue
        if (flag := truth(fields[name])) is None:
            raise BadRecord(
                f"the field {name!r} holds {brief(fields[name])}, but a turn is either trained "
                "on or not. Write 1 or 0, or true or false, or remove the field."
            )
        if flag == (name in masks):
            return False
        if name in TRAIN_FLAGS:
            wanted = True
    if wanted is None and _TRUTH.get(label) is False:
        raise UnclearWeight(
            f"the field 'label' holds {brief(fields['label'])}, which may reject the answer or "
            "name a class. Write false for a rejected answer, or rename a field of classes.",
            "label",
        )
    return wanted


def refuse_rewards(fields: dict[str, Any]) -> None:
    for name in REWARDS:
        if name in fields and _is_filled(fields[name]):
            raise UnclearWeight(
                f"the field {name!r} holds {brief(fields[name])}, but only loss=grpo trains on "
                "rewards, and only on those of a whole rollout. Otherwise bad answers are learned "
                "as much as good ones, so keep only the good answers, and remove the field.",
                name if truth(fields[name]) is not None else None,
            )


def refuse_media(fields: dict[str, Any]) -> None:
    for name in MEDIA:
        if name in fields and fields[name] and _is_filled(fields[name]):
            raise media_error(f"the field {name!r}")


def media_error(what: str) -> BadRecord:
    return BadRecord(
        f"{what} holds an image, a sound or a file, but Stagewise trains on text alone, so the "
        "model would learn to describe what it cannot see. Remove the records that need one."
    )


def _is_filled(value: Any) -> bool:
    return value not in (None, "", "[]", [], {})


def truth(value: Any) -> bool | None:
    return _TRUTH.get(plain(str(value)))
