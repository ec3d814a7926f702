"""Composes a config from the defaults, an earlier run, an experiment and the command line.

Each of these overrides the one before. Hydra composes the files, but the keys are laid over them
here, because in Hydra a value written in an experiment beats an option chosen on the command line,
and a key cannot choose its option.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import inherited, keys, rules, stored
from trainer.config.batch import outdated_batch_keys
from trainer.config.elastic import with_open_layout
from trainer.config.keys import DEFAULTS, SPECS, Values, build, flatten, nest, show, unknown_key
from trainer.config.overrides import Choices, merge, read
from trainer.config.presets import Presets
from trainer.config.schema import (
    OUTPUTS,
    CheckpointConfig,
    Config,
    DataConfig,
    LossConfig,
    RunConfig,
)
from trainer.console.redaction import REDACTED
from trainer.errors import InputError

AdapterKeys = Callable[[Values], Values]

_SAMPLE_STEPS = 200
_LORA_LR_FACTOR = 10
# With model.config, these replace what the option `hf` suggests for fine-tuning.
PRETRAINING = {"data.seq_len": 4096, "optim.lr": 3e-4, "optim.warmup_fraction": "auto"}
# A few steps at fine-tuning's rate can undo a model that is trained on preferences or rewards.
_LOSS_RATES = {"dpo": 1e-6, "simpo": 1e-6, "grpo": 1e-6, "reward": 1e-5}

# Choosing an option of these groups discards all that was inherited for the group.
_REPLACED_WHOLE = ("model", "mesh", "hardware")
# An evaluation takes these from its checkpoint. The layout is chosen for the devices at hand.
_OF_AN_EVALUATION = (
    *("model.", "lora.", "data.", "loss.", "optim.", "train.seed", "train.precision"),
    *("train.eval_batches", "train.hang_timeout_s"),
)
_STARTS = ("model.pretrained", "model.adapter")
_SPLITTING = {"mesh.pp", "mesh.tp", "mesh.cp"}
# These decide other keys' defaults.
_SUGGESTING = (
    *("model.suggests", "model.kind", "model.config", "lora.rank", "loss.kind"),
    *("optim.kind", "optim.min_lr", "optim.decay_steps"),
)
# Without a global batch of its own, an evaluation fits every mesh.dp.
_EVALUATION_BATCH = {"train.micro_batch_size": 1, "schedule.microbatches": 16}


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
        return _compose(presets.values({}), command_line, presets, None, *lookups)
    before = stored.load(earlier / "resolved.yaml" if earlier.is_dir() else earlier)
    values = _earlier_values(before, command_line, presets)
    config = _compose(values, deepcopy(command_line), presets, earlier, *lookups)
    # What a run keeps is not for another run to lower.
    if _resumed_folder(config.run.dir, config.run.name):
        values |= dict.fromkeys(keys.RETENTION_KEYS)
        config = _compose(values, command_line, presets, earlier, *lookups)
    inherited.announce(config, before, earlier)
    return config


def _resumed_folder(folder: object, name: object) -> Path | None:
    """The folder of `run.dir` or `run.name`, if it has checkpoints."""
    if not (folder or name):
        return None
    path = Path(str(folder)).expanduser() if folder else OUTPUTS / str(name)
    return path if any(path.glob("checkpoints/step-*")) else None


def compose_evaluation(
    overrides: Sequence[str], presets: Presets, trained: Config, checkpoint: Path
) -> Config:
    """The config that evaluates `checkpoint`, or a run's last, which was trained with `trained`."""
    return _of_checkpoint("eval", overrides, presets, trained, checkpoint)


def compose_generation(
    overrides: Sequence[str], presets: Presets, trained: Config, checkpoint: Path, has_prompts: bool
) -> Config:
    """The same, to generate. The run's loss matters only where it says how prompts are read."""
    if reason := rules.why_no_generation(trained):
        raise InputError(f"{checkpoint} cannot generate: {reason}. Use stagewise eval.")
    if has_prompts or trained.loss.kind == "distill":
        trained = replace(trained, loss=LossConfig())
    if has_prompts:
        of_records = (*rules.HELD_OUT_KEYS, "data.fields")
        unread = {key.removeprefix("data."): DEFAULTS[key] for key in of_records}
        trained = replace(trained, data=replace(trained.data, **unread))
    config = _of_checkpoint("generate", overrides, presets, trained, checkpoint, not has_prompts)
    samples = config.train.samples or (0 if has_prompts else trained.train.samples)
    return replace(config, train=replace(config.train, samples=samples))


def _of_checkpoint(
    command: str,
    overrides: Sequence[str],
    presets: Presets,
    trained: Config,
    checkpoint: Path,
    reads_held_out: bool = True,
) -> Config:
    command_line = read(list(overrides))
    for key in command_line.values:
        if key.startswith("checkpoint."):
            raise InputError(
                f"{key} does not apply to stagewise {command}, which saves nothing and reads the "
                "checkpoint that its first argument names. Leave it out."
            )
    taken = {k: v for k, v in keys.values_of(trained).items() if k.startswith(_OF_AN_EVALUATION)}
    if any(key in command_line.values for key in rules.HELD_OUT_KEYS):
        taken |= {key: DEFAULTS[key] for key in (*rules.HELD_OUT_KEYS, "train.eval_batches")}
    taken |= {"checkpoint.init_from": str(checkpoint), "checkpoint.enabled": False}
    taken |= {"train.steps": 1, **_EVALUATION_BATCH}  # epochs would open the training data
    values = {k: v for k, v in presets.values({}).items() if not k.startswith(_OF_AN_EVALUATION)}
    config = _compose(values | stored.map_text(taken, _literal), command_line, presets, checkpoint)
    _refuse_unread_data(config.data, command_line)
    if reads_held_out and not rules.holds_out(config.data):
        lack = f"to evaluate {checkpoint} on. Add"
        if command == "generate":
            lack = "to take prompts from. Give --prompt TEXT, or add"
        raise InputError(
            f"There is no held-out data {lack} data.eval_path=FILE"
            f"{', or data.eval_split=SPLIT' if config.data.dataset else ''}."
        )
    read_data = trained.data if config.data.eval_fraction else replace(trained.data, path=None)
    used = replace(trained, data=read_data, checkpoint=CheckpointConfig())
    inherited.announce(config, used, checkpoint)
    return config


def _refuse_unread_data(data: DataConfig, command_line: Choices) -> None:
    """An evaluation reads the training data only to take a share or a split out of it."""
    unread = ["data.path", "data.split"] + ["data.dataset", "data.subset"] * (not data.eval_split)
    given = [key for key in unread if command_line.values.get(key)]
    if given and not data.eval_fraction:
        raise InputError(
            f"{given[0]} names the training data, which this evaluation does not read. To evaluate "
            f"on other data, use data.eval_path=FILE"
            f"{', or data.eval_split=SPLIT' if data.dataset else ''}."
        )


def _compose(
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
        values = _lay_over(values, settings, presets, has_examples)
    given = experiment.values | command_line.values
    if before and rules.kind_of("loss", before) != rules.kind_of("loss", values):
        values = _for_another_loss(values, before, given, presets)
    if "data.max_len" not in given:
        values = _with_implied_limit(values, before)
    if adapter_keys and any(values.get(key) not in (None, before.get(key)) for key in _STARTS):
        values = _with_adapter(values, given, adapter_keys)
    defaults = _with_suggestions({key: values[key] for key in _SUGGESTING if key in values})
    values = _interpolate(_with_suggestions(values))
    config = build(values, defaults)
    rules.check_options(values)
    rules.check(config)
    lora_keys = [key for key in command_line.values if key.startswith("lora.")]
    if lora_keys and "lora.rank" not in lora_keys and not config.lora.rank:
        raise InputError(f"{lora_keys[0]} does nothing while LoRA is off. Add lora.rank=16.")
    if lost := list(_redacted_keys(values)):
        raise InputError(f"{lost[0]} held a secret, which {earlier} did not keep. Give it again.")
    return config


def _for_another_loss(values: Values, before: Values, given: Values, presets: Presets) -> Values:
    """Drop the earlier run's values of the keys for which either loss has defaults of its own."""
    own_floor = {"optim.min_lr": given.get("optim.min_lr")}
    outdated = {*_loss_suggestions(before), *_loss_suggestions(values | own_floor)}
    if "optim.lr" in outdated:  # the floor was chosen for that rate
        outdated.add("optim.min_lr")
    kept = {key: value for key, value in values.items() if key in given or key not in outdated}
    if values.get("model.kind") == "hf":
        kept.setdefault("model.suggests", presets.values({"model": "hf"})["model.suggests"])
    return kept


def _with_adapter(values: Values, given: Values, adapter_keys: AdapterKeys) -> Values:
    """An adapter's settings replace inherited ones. Those that are `given` are checked later."""
    resolved = _interpolate(_with_suggestions(values))
    if not resolved.get("model.adapter") and _began_without_adapter(resolved):
        return values
    taken = stored.map_text(adapter_keys(resolved), _literal)
    return values | {k: v for k, v in taken.items() if not (k.startswith("lora.") and k in given)}


def _began_without_adapter(values: Values) -> bool:
    """A run stays on its bare model, though an adapter may lie beside that."""
    folder = _resumed_folder(values.get("run.dir"), values.get("run.name"))
    file = folder and folder / "resolved.yaml"
    return bool(file and file.exists() and not stored.load(file).model.adapter)


def _with_implied_limit(values: Values, before: Values) -> Values:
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


def _redacted_keys(values: Values, prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _redacted_keys(value, f"{prefix}{name}.")
        elif REDACTED in show(value):
            yield f"{prefix}{name}"


def run_settings(overrides: Sequence[str], presets: Presets) -> RunConfig:
    """The folder and name of a sweep, whose shared overrides need not make a whole config."""
    command_line = read(list(overrides))
    given = presets.experiment(command_line.options.get("experiment", "none")).values
    given |= command_line.values
    name = given.get("run.name")
    of_each_job = "${" in str(name)
    values = {"run.dir": given.get("run.dir"), "run.name": None if of_each_job else name}
    return build(_interpolate(values)).run


def _lay_over(below: Values, settings: Choices, presets: Presets, has_examples: bool) -> Values:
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


def _earlier_values(config: Config, command_line: Choices, presets: Presets) -> Values:
    """An earlier run's config, less its folder and the devices that it happened to find."""
    values = keys.values_of(with_open_layout(config) if config.launcher.min_nodes else config)
    values |= {"run.dir": None, "run.name": None, "hardware.devices": None}
    values["checkpoint.new_data"] = False  # it allowed one change of the data, and not every one
    if config.hardware.kind == "auto":
        values = {k: v for k, v in values.items() if not k.startswith("hardware.")} | {
            "hardware.stages": config.hardware.stages,
            "hardware.p2p_latency_ms": config.hardware.p2p_latency_ms,
            "hardware.network_gbit_per_s": config.hardware.network_gbit_per_s,
            "hardware.links": config.hardware.links,
            "hardware.price_per_hour": config.hardware.price_per_hour,
        }
    if config.hardware.device == "cuda" and _SPLITTING & set(command_line.values):
        values["mesh.dp"] = None
    other_start = "model.config" if config.model.pretrained else "model.pretrained"
    if command_line.values.get(other_start):
        del values["optim.lr"]  # a rate for random weights would wreck pretrained ones
        values["model.suggests"] = presets.values({"model": "hf"})["model.suggests"]
    if command_line.values.get("lora.rank") == 0:
        values["lora.also_train"] = None  # the run may have chosen them, and now all weights train
    return stored.map_text(values, _literal)


def _with_suggestions(values: Values) -> Values:
    """The model's preset suggests a learning rate, context and length, where nobody set them."""
    values = dict(values)
    suggested = dict(values.pop("model.suggests", None) or {})
    for_muon = suggested.pop("muon", {})
    if values.get("optim.kind") == "muon":
        suggested |= for_muon
    for key in (*suggested, *values):
        if key not in DEFAULTS:
            raise unknown_key(key)
    if values.get("model.kind") == "hf" and values.get("lora.rank") and "optim.lr" in suggested:
        suggested["optim.lr"] *= _LORA_LR_FACTOR
    elif values.get("model.config"):
        suggested |= PRETRAINING
    suggested |= _loss_suggestions(values)
    if "optim.warmup_steps" in values:
        suggested.pop("optim.warmup_fraction", None)
    own_data = values.get("data.path") or values.get("data.dataset")
    steps = suggested.pop("train.steps", None if own_data else _SAMPLE_STEPS)
    if all(values.get(key) in (None, "auto") for key in rules.LENGTH_KEYS):
        values |= {"train.steps": steps, "train.epochs": None if steps else 1}
    return suggested | values


def _loss_suggestions(values: Values) -> Values:
    """These losses are for trained weights, which a config cannot tell from random ones."""
    if (kind := str(rules.kind_of("loss", values))) not in _LOSS_RATES:
        return {}
    # A mask would add noise to a difference of scores, and rule out sharing.
    suggested: Values = {"lora.dropout": 0.0}
    if rules.kind_of("model", values) in ("builtin", "hf"):
        suggested["model.dropout"] = 0.0
    factor = _LORA_LR_FACTOR if values.get("lora.rank") else 1
    suggested["optim.lr"] = float(f"{_LOSS_RATES[kind] * factor:g}")
    if kind == "grpo" and not (values.get("optim.min_lr") or values.get("optim.decay_steps")):
        suggested["optim.lr_decay"] = "constant"  # each round of rollouts extends the run
    return suggested


def _interpolate(values: Values) -> Values:
    """Resolve `${…}`, except in shell lines, where it is the shell's."""
    if "${" not in repr(values):
        return values
    shell = {key: values[key] for key in ("launcher.setup",) if key in values}
    try:
        tree = OmegaConf.create(nest(DEFAULTS | values | dict.fromkeys(shell)))
        resolved: Any = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(
            f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}. "
            "Write \\${ for a literal ${."
        ) from None
    return flatten(resolved) | shell


def _literal(key: str, text: str) -> str:
    return text if key == "launcher.setup" else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
