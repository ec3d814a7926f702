"""Lays an experiment or the command line over the values below, and drops what that outdates."""

from trainer.config import rules
from trainer.config.batch import outdated_batch_keys
from trainer.config.keys import SPECS, Values
from trainer.config.overrides import Choices, merge
from trainer.config.presets import Presets

# Choosing an option of these groups discards all that was inherited for the group.
_REPLACED_WHOLE = ("model", "mesh", "hardware")


def lay_over(below: Values, settings: Choices, presets: Presets, has_examples: bool) -> Values:
    options = rules.implied_options(settings.values, below) | settings.options
    usual = presets.values({})
    chosen = {
        key: value
        for key, value in presets.values(options).items()
        if key.split(".")[0] in options or usual.get(key) != value
    }
    given = merge(chosen, settings.values)
    replaced = tuple(f"{group}." for group in _REPLACED_WHOLE if group in options)
    kept = {key: value for key, value in below.items() if not key.startswith(replaced)}
    after = kept | given
    outdated = outdated_batch_keys(below, given, after.get("mesh.dp"), has_examples)
    outdated |= {
        key
        for key, value in kept.items()
        if any(_choice(below, cause) != _choice(after, cause) for cause in _chosen_for(key))
        or (key.split(".")[0] in options and rules.is_stray(key, value, after))
    }
    if "partition.cuts" in outdated and below["partition.cuts"]:
        outdated.add("partition.kind")
    return merge({key: value for key, value in kept.items() if key not in outdated}, given)


def _choice(values: Values, key: str) -> object:
    """A key's value, except that another commit of a data set is still the same choice."""
    value = values.get(key)
    return value.partition("@")[0] if key == "data.dataset" and isinstance(value, str) else value


def _chosen_for(key: str) -> list[str]:
    return SPECS[key].chosen_for.split() if key in SPECS else []


def with_implied_limit(values: Values, before: Values) -> Values:
    """A `data.seq_len` that the user gives is also `data.max_len`, unless that has its own value.

    `before` are an earlier run's values. A model's suggestions are not yet among `values`.
    """
    seq_len = values.get("data.seq_len")
    is_implied = values.get("data.max_len") in (None, before.get("data.seq_len"))
    if is_implied and seq_len != before.get("data.seq_len"):
        # It comes last, so that a wrong value is reported under the key that the user gave.
        others = {key: value for key, value in values.items() if key != "data.max_len"}
        return others | {"data.max_len": seq_len}
    return values
