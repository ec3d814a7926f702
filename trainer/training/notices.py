"""What a user should know about an imported model before training it."""

from trainer.config.schema import Config
from trainer.hub.config import dropout_notice, length_notice
from trainer.models.units import ModelSpec


def model_notices(config: Config, model: ModelSpec) -> list[str]:
    notices: list[str | None] = list(model.notices)
    if model.kind == "hf" and model.architecture:
        notices += [
            f"model.backend=native: the model is Stagewise's own {model.architecture.family}.",
            dropout_notice(config.model),
            length_notice(config.model, config.data.seq_len),
        ]
    if model.library:
        from trainer.backends.transformers.weights import LibraryWeights

        notices += LibraryWeights(config.model, model).notices()
    return [notice for notice in notices if notice]
