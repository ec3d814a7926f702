"""Names the model and the data of a run, as its report's header shows them."""

from contextlib import suppress
from typing import Any

from trainer.config import stored
from trainer.config.rules import named_sets
from trainer.config.schema import Config, DataConfig, LossConfig
from trainer.errors import InputError
from trainer.losses.registry import loss_of
from trainer.models.backends import configured_backend
from trainer.planning.search.explain import count
from trainer.runs.files import CONFIG
from trainer.runs.run import Run

_MOST_NAMED = 4


def subject(run: Run) -> dict[str, str]:
    """Return each label's text. A run whose config is missing or damaged has none."""
    with suppress(InputError):
        config = stored.load(run.folder / CONFIG)
        # After checkpoint.new_data, the config no longer says what the earlier steps read.
        first = run.summary.get("data_from_step", 1)
        label = f"Data from step {first:,}" if first > 1 else "Data"
        texts = {
            "Model": _model(config, run),
            "Loss": "" if config.loss == LossConfig() else _loss(config.loss),
            label: _training_data(config),
            "Held out": _held_out(config.data),
        }
        return {label: text for label, text in texts.items() if text}
    return {}


def has_fused_head(run: Run) -> bool:
    """Whether the head works out its gradients with the loss, in its forward."""
    with suppress(InputError):
        return configured_backend(stored.load(run.folder / CONFIG).model).supports_losses
    return False


def _model(config: Config, run: Run) -> str:
    model = config.model
    parts = [model.pretrained or model.config or model._target_ or model.family or model.kind]
    if model.revision:
        parts.append(f"revision {model.revision[:12]}")
    if model.layers:
        parts.append(f"{model.layers} layer{'s' * (model.layers > 1)}")
    if params := run.summary["measured"].get("workload", {}).get("the number of parameters"):
        parts.append(f"{count(params)} parameters")
    if config.lora.rank:
        parts.append(f"LoRA of rank {config.lora.rank}")
    return ", ".join(parts)


def _loss(loss: LossConfig) -> str:
    named = loss.teacher or loss._target_
    return f"{loss.kind}, {named}" if named else loss.kind


def _training_data(config: Config) -> str:
    data = config.data
    if data.dataset:
        subset = f", subset {data.subset}" if data.subset else ""
        name = f"{data.dataset}{subset}, split {data.split or 'train'}"
    else:
        name = _sources(data.path) if data.path else "Python's documentation topics"
    if loss_of(config.loss).example != "documents":  # a pair or a group is a sequence of any length
        return name
    return f"{name}, in sequences of {data.seq_len:,} tokens"


def _held_out(data: DataConfig) -> str:
    if sets := named_sets(data):
        return "; ".join(f"{name}: {_sources(source)}" for name, source in sets.items())
    if data.eval_split:
        return f"split {data.eval_split}"
    if data.eval_fraction:
        return f"{100 * data.eval_fraction:g}% of the data"
    return _sources(data.eval_path) if data.eval_path else ""


def _sources(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _MOST_NAMED:,} more" * (len(value) > _MOST_NAMED)
        return ", ".join(map(_sources, value[:_MOST_NAMED])) + more
    if isinstance(value, dict):
        weight = f" (weight {value['weight']})" if "weight" in value else ""
        return _sources(value.get("path")) + weight
    return str(value)
