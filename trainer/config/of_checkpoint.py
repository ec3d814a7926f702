"""Composes the config of `eval` and `generate` from the one that a checkpoint was trained with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer.config import inherited, keys, rules, stored
from trainer.config.compose import compose_over
from trainer.config.composition.interpolation import literal
from trainer.config.keys import DEFAULTS
from trainer.config.overrides import Choices, read
from trainer.config.presets import Presets
from trainer.config.schema import CheckpointConfig, Config, DataConfig, LossConfig
from trainer.errors import InputError

# An evaluation takes these from its checkpoint. The layout is chosen for the devices at hand.
_OF_AN_EVALUATION = (
    *("model.", "lora.", "data.", "loss.", "optim.", "train.seed", "train.precision"),
    *("train.eval_batches", "train.hang_timeout_s"),
)
# Without a global batch of its own, an evaluation fits every mesh.dp.
_EVALUATION_BATCH = {"train.micro_batch_size": 1, "schedule.microbatches": 16}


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
    config = compose_over(
        values | stored.map_text(taken, literal), command_line, presets, checkpoint
    )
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
