"""A reward model on the hub is a sequence classifier with one label."""

from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.files import read_settings, shown_source, text_settings
from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import is_score

SUFFIX = "ForSequenceClassification"
AUTO_CLASS = f"AutoModel{SUFFIX}"


def is_classifier(settings: dict[str, Any]) -> bool:
    """Whether a config.json is that of a sequence classifier."""
    classes = settings.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(SUFFIX) for name in classes)


def is_published(name: str, source: ModelConfig) -> bool:
    """Whether `model.pretrained` must bring this parameter. A language model has no score head."""
    return is_classifier(read_settings(source)) if is_score(name) else not is_adapter(name)


def check_published_head(source: ModelConfig, has_score_head: bool) -> None:
    """Refuse a classifier whose head the run cannot use."""
    settings = read_settings(source)
    if not is_classifier(settings):
        return
    original = "give the language model that it was made from"
    if not has_score_head:
        raise InputError(
            f"{shown_source(source)} is a sequence classifier, which predicts no tokens. "
            f"Train it on with loss=reward, or {original}."
        )
    names = settings.get("id2label")
    labels = len(names) if isinstance(names, dict) else settings.get("num_labels", 2)
    if labels != 1:
        raise InputError(
            f"{shown_source(source)} is a classifier with {labels} labels, and loss=reward trains "
            f"one score. Use a classifier with one label, or {original}."
        )


def classifier_settings(settings: dict[str, Any], model_class: str) -> dict[str, Any]:
    """The config.json of a model with its head replaced by a score head."""
    if is_classifier(settings):
        return settings
    others = {key: value for key, value in settings.items() if key != "num_labels"}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return others | labels | {"architectures": [model_class]}


def classifier_source(
    source: dict[str, Any], model_class: str, dtypes: dict[str, str]
) -> dict[str, Any]:
    """What `Pretrained.record` would give for the classifier, which has these tensors."""
    settings = classifier_settings(source["config"], model_class)
    return source | {"config": settings, "generation_config": None, "dtypes": dtypes}


def pad_token_of(source: dict[str, Any]) -> Any:
    return text_settings(source["config"]).get("pad_token_id")


def with_pad_token(source: dict[str, Any], pad_id: int | None) -> dict[str, Any]:
    """`transformers` scores the last token that is not this one, so it must be the run's."""
    settings = source["config"]
    padded = {"pad_token_id": pad_id}
    text = text_settings(settings)
    inner = {key: text | padded for key, value in settings.items() if value is text}
    return source | {"config": settings | padded | inner}
