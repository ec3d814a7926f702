"""Checks that a held-out loss which is about to be measured means what it seems to."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from trainer import console
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config, DataConfig
from trainer.data.prepare import open_held_out
from trainer.data.preview import names
from trainer.data.provenance import is_same_tokenizer
from trainer.data.sequences import Dataset
from trainer.data.sources.paths import local_files, training_sources
from trainer.data.sources.splits import is_on_hub
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError
from trainer.losses.loss import SAMPLER_LOGPROBS
from trainer.losses.registry import loss_of

_LOOKED_AT = 128  # sequences of each set


def check_measurable(config: Config, vocab: int | None) -> None:
    """Without the sampler's log-probabilities, a rollout's ratio is 1 for any weights."""
    if loss_of(config.loss).example != "group":
        return
    sets = [each.sample(_LOOKED_AT) for each in open_held_out(config, vocab).values()]
    groups = (group for each in sets for (group,) in each.read_examples(0, each.epoch_length))
    if not sets or any(SAMPLER_LOGPROBS in group.token_columns for group in groups):
        return
    cause = f"the held-out rollouts have no '{SAMPLER_LOGPROBS}', so eval/loss is a constant"
    if config.checkpoint.keep_best:
        raise InputError(
            f"checkpoint.keep_best=true cannot choose a checkpoint: {cause}. Add the sampler's to "
            "them, or use checkpoint.keep_best=false."
        )
    console.tell(f"Warning: {cause}. Judge the model by the rewards of new rollouts.")


def check_held_out(config: Config, manifest: Manifest, sets: Mapping[str, Dataset]) -> list[str]:
    """Refuse another tokenizer, and return the warnings about data that the run trained on."""
    trained = stored_config(manifest.config)
    is_tokenized = any(each.fingerprint["data.tokenizer"] != "none" for each in sets.values())
    if is_tokenized:
        check_tokenizer(config, manifest)
    if seen := _seen_in_training(config.data, trained.data, manifest, sets):
        return [f"Warning: {seen}, so the loss may show what the model memorised."]
    return []


def check_tokenizer(config: Config, manifest: Manifest) -> None:
    if not is_same_tokenizer(manifest.data, load_tokenizer(config)):
        trained = stored_config(manifest.config)
        raise InputError(
            f"The tokenizer ({config.data.tokenizer or 'the default'}) has other tokens than the "
            f"one that the checkpoint was trained with ({trained.data.tokenizer or 'the default'})"
            ". Leave data.tokenizer out, or name an unchanged copy of the run's."
        )


def _seen_in_training(
    data: DataConfig, trained: DataConfig, manifest: Manifest, sets: Mapping[str, Dataset]
) -> str | None:
    if data.eval_fraction and sets[""].fingerprint["data.path"] != manifest.data["data.path"]:
        return (
            f"data.eval_fraction={data.eval_fraction:g} takes its share from other data than the "
            "run's. It is not what the run held out (data.eval_path evaluates a whole file)"
        )
    if data.eval_fraction > trained.eval_fraction:
        return (
            f"data.eval_fraction={data.eval_fraction:g} reaches into the training data, of which "
            f"the run held out {100 * trained.eval_fraction:g}%"
        )
    split = attrgetter("dataset", "subset")
    if split(data) == split(trained) and data.eval_split == (trained.split or "train"):
        return f"the run was trained on data.eval_split={data.eval_split}"
    if both := _held_out_files(data) & _training_files(trained):
        return f"the run was trained on {names(sorted(both))}"
    return None


def _held_out_files(data: DataConfig) -> set[Path]:
    files = local_files(replace(data, eval_fraction=0), trains=False, missing_ok=True)
    return {file.resolve() for file in files}


def _training_files(data: DataConfig) -> set[Path]:
    """The local files that are still there. A folder or glob leaves the held-out ones out."""
    if not (data.dataset and is_on_hub(data.dataset)):
        with suppress(InputError):
            held = _held_out_files(data)
            return {
                file.resolve()
                for source in training_sources(data)
                for file in source.files
                if file in source.named or file.resolve() not in held
            }
    return set()
