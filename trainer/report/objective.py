"""What ranks jobs that have no `run.objective`, and whether their losses compare."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainer.config.keys import Values

SPEED = "train/tokens_per_s"
TRAINING_LOSS = "train/loss"
HELD_OUT_LOSS = "eval/loss"
HELD_OUT_ACCURACY = "eval/accuracy"

# These decide where and how fast a job runs and what it records, but not what it learns.
_LAYOUT_SECTIONS = ("mesh", "schedule", "partition", "memory", "hardware", "launcher", "deepspeed")
_RECORD_SECTIONS = ("run", "wandb", "checkpoint")
_LAYOUT_KEYS = (
    *("train.micro_batch_size", "train.micro_batch_tokens", "train.hang_timeout_s"),
    *("train.eval_every", "train.eval_batches", "train.eval_at_start", "train.noise_scale_every"),
    "train.samples",
    *("model.attention", "model.backend", "model.compile"),
)
_STARTING_WEIGHTS = ("checkpoint.init_from", "checkpoint.resume")
_TRAINING_SOURCES = {"data.path", "data.dataset", "data.subset", "data.split"}


def default_objective(varied: Collection[str], emulated: bool, measured: Collection[str]) -> str:
    """`varied` are the keys or groups in which the jobs differ, and `measured` the metrics that
    they all have. Emulated jobs learn nothing."""
    if emulated or all(map(_is_layout, varied)):
        return SPEED
    if HELD_OUT_ACCURACY in measured and any(map(_defines_loss, varied)):
        return HELD_OUT_ACCURACY
    return HELD_OUT_LOSS if HELD_OUT_LOSS in measured else TRAINING_LOSS


def differing(jobs: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the keys that do not have the same value in all jobs."""
    keys = {key for job in jobs for key in job}
    return {key for key in keys if any(job.get(key) != jobs[0].get(key) for job in jobs)}


def varied_in(configs: Sequence[Values]) -> set[str]:
    """A job that gives `schedule.microbatches` need not give the global batch that follows."""
    keys = differing(configs)
    if not all(config["train.global_batch_size"] for config in configs):
        keys.discard("train.global_batch_size")
    return keys


def loss_caveats(metric: str, configs: Sequence[Values]) -> list[str]:
    """Say why the losses of jobs with these configs may not compare."""
    keys = differing(configs)
    notes = []
    if unlike := sorted(_measured_on(metric, keys, configs)):
        notes.append(
            f"Warning: the jobs differ in {', '.join(unlike)}, so each {metric} is measured on "
            "other tokens, and the lowest need not be the best model's. Compare them on one "
            "data.eval_path with the same tokenizer, template and lengths."
        )
    if unlike := sorted(filter(_defines_loss, keys)):
        notes.append(
            f"Warning: the jobs differ in {', '.join(unlike)}, so each {metric} is another "
            "function, and the lowest need not be the best model's. Hold data out, and compare a "
            f"metric that they share, such as with run.objective={HELD_OUT_ACCURACY}."
        )
    models = sorted(keys & {"model.pretrained", "model.config"})
    if models and not all(config["data.tokenizer"] for config in configs):
        notes.append(
            f"Warning: the jobs differ in {', '.join(models)}. A loss is per token, so it "
            "compares only between models with the same tokenizer."
        )
    return notes


def _defines_loss(key: str) -> bool:
    """The z-loss is no part of the loss that is reported."""
    return key.partition(".")[0] == "loss" and key != "loss.z_weight"


def _is_layout(key: str) -> bool:
    section = key.partition(".")[0]
    if section in (*_LAYOUT_SECTIONS, *_RECORD_SECTIONS):
        return key not in _STARTING_WEIGHTS
    return key in _LAYOUT_KEYS


def _measured_on(metric: str, keys: Collection[str], configs: Sequence[Values]) -> set[str]:
    """Return those of the keys that decide which tokens the loss is the mean of."""
    found = {key for key in keys if key.startswith("data.")}
    if metric == TRAINING_LOSS:  # it is the last batch's, which the seed chooses
        found -= {"data.eval_path", "data.eval_split"}
        return found | ({"train.seed"} & set(keys))
    if all(config["data.eval_path"] for config in configs):
        found -= _TRAINING_SOURCES
    return (found - {"data.shuffle"}) | ({"train.eval_batches"} & set(keys))
