"""A reward model is the library's own sequence classifier, around a language model's body."""

import json
from typing import Any

from trainer.backends.transformers.probe import ProbeResult, outline
from trainer.backends.transformers.skeleton import Json, classifier_name, skeleton
from trainer.errors import InputError
from trainer.hub.classifier import classifier_settings, is_classifier
from trainer.models.blocks.library import LibraryModel
from trainer.models.blocks.score import SCORE


def language_model_settings(settings: Json) -> Json:
    """The self-check needs logits, so it runs a classifier's layers in their language model."""
    return settings | {"architectures": None} if is_classifier(settings) else settings


def classifier_of(language: Any, found: ProbeResult, shown: str) -> tuple[Any, ProbeResult]:
    """Return the skeleton and the outline of a language model with a score head for its own.

    A model whose export `transformers` could not load is refused.
    """
    settings = json.loads(found.model.settings)
    name = classifier_name(settings)
    if not name:
        kind = json.dumps(settings["model_type"])
        raise _refusal(shown, f"transformers has no sequence classifier for model_type={kind}")
    settings = classifier_settings(settings, name)
    whole = skeleton(settings, "eager", language.config.dtype)
    body = f"{whole.base_model_prefix}."
    names = set(whole.state_dict())
    has_same_body = names - {SCORE} == {n for n in language.state_dict() if n.startswith(body)}
    if SCORE not in names or not has_same_body:
        reason = f"{name} is not the body of {type(language).__name__} under one linear map"
        raise _refusal(shown, reason)
    return whole, outline(LibraryModel(json.dumps(settings), tables=found.model.tables))


def _refusal(shown: str, reason: str) -> InputError:
    return InputError(
        f"loss=reward cannot make a reward model of {shown}, because {reason}. Use a model of "
        "another architecture, or loss=dpo on the same pairs."
    )
