"""Composes a config from the defaults, an earlier run, an experiment and the command line.

Each of these overrides the one before. Hydra composes the files, but the keys are laid over them
here, because in Hydra a value written in an experiment beats an option chosen on the command line,
and a key cannot choose its option.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

from trainer.config import inherited, keys, rules, stored
from trainer.config.composition.adapter import STARTS, AdapterKeys, with_adapter
from trainer.config.composition.earlier import (
    earlier_values,
    for_another_loss,
    redacted_keys,
    resumed_folder,
)
from trainer.config.composition.interpolation import interpolate
from trainer.config.composition.layers import lay_over, with_implied_limit
from trainer.config.composition.suggestions import SUGGESTING, with_suggestions
from trainer.config.keys import Values, build
from trainer.config.overrides import Choices, read
from trainer.config.presets import Presets
from trainer.config.schema import Config, RunConfig
from trainer.errors import InputError


def compose(
    overrides: Sequence[str],
    presets: Presets | None = None,
    earlier: Path | None = None,
    has_examples: Callable[[Config], bool] | None = None,
    adapter_keys: AdapterKeys | None = None,
) -> Config:
    """`earlier` is the run folder of --from. `has_examples` looks at a config's data, and
    `adapter_keys` gives the keys that follow from an adapter which the values name."""
    presets = presets or Presets()
    command_line = read(list(overrides))
    lookups = has_examples, adapter_keys
    if not earlier:
        return compose_over(presets.values({}), command_line, presets, None, *lookups)
    file = earlier / "resolved.yaml" if earlier.is_dir() else earlier
    # A run from before trunks did not choose to have none. Only its resume goes on without them.
    before = stored.load(file, lacking={"schedule.open_trunks": None})
    values = earlier_values(before, command_line, presets)
    config = compose_over(values, deepcopy(command_line), presets, earlier, *lookups)
    # What a run keeps is not for another run to lower.
    if resumed_folder(config.run.dir, config.run.name):
        values |= dict.fromkeys(keys.RETENTION_KEYS)
        config = compose_over(values, command_line, presets, earlier, *lookups)
    inherited.announce(config, before, earlier)
    return config


def compose_over(
    values: Values,
    command_line: Choices,
    presets: Presets,
    earlier: Path | None,
    has_examples: Callable[[Config], bool] | None = None,
    adapter_keys: AdapterKeys | None = None,
) -> Config:
    """`values` are the defaults, or else those that were stored in `earlier`."""
    experiment = presets.experiment(command_line.options.pop("experiment", "none"))
    layered = partial(_layered, values, experiment, command_line, presets, earlier, adapter_keys)
    config = layered(has_examples=False)
    inherited_batch = (values | experiment.values).get("train.global_batch_size")
    has_given_way = inherited_batch and not config.train.global_batch_size
    if has_given_way and has_examples and has_examples(config):
        return layered(has_examples=True)
    return config


def _layered(
    values: Values,
    experiment: Choices,
    command_line: Choices,
    presets: Presets,
    earlier: Path | None,
    adapter_keys: AdapterKeys | None,
    has_examples: bool,
) -> Config:
    before = values if earlier else {}
    for settings in (experiment, command_line):
        values = lay_over(values, settings, presets, has_examples)
    given = experiment.values | command_line.values
    if before and rules.kind_of("loss", before) != rules.kind_of("loss", values):
        values = for_another_loss(values, before, given, presets)
    if "data.max_len" not in given:
        values = with_implied_limit(values, before)
    if adapter_keys and any(values.get(key) not in (None, before.get(key)) for key in STARTS):
        values = with_adapter(values, given, adapter_keys)
    defaults = with_suggestions({key: values[key] for key in SUGGESTING if key in values})
    values = interpolate(with_suggestions(values))
    config = build(values, defaults)
    rules.check_options(values)
    rules.check(config)
    lora_keys = [key for key in command_line.values if key.startswith("lora.")]
    if lora_keys and "lora.rank" not in lora_keys and not config.lora.rank:
        raise InputError(f"{lora_keys[0]} does nothing while LoRA is off. Add lora.rank=16.")
    if lost := list(redacted_keys(values)):
        raise InputError(f"{lost[0]} held a secret, which {earlier} did not keep. Give it again.")
    return config


def run_settings(overrides: Sequence[str], presets: Presets) -> RunConfig:
    """The folder and name of a sweep, whose shared overrides need not make a whole config."""
    command_line = read(list(overrides))
    given = presets.experiment(command_line.options.get("experiment", "none")).values
    given |= command_line.values
    name = given.get("run.name")
    of_each_job = "${" in str(name)
    values = {"run.dir": given.get("run.dir"), "run.name": None if of_each_job else name}
    return build(interpolate(values)).run
