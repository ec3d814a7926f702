"""The backend of layers that wait. Describing a model imports no torch."""

from trainer.backends.backend import Backend
from trainer.config.schema import Config
from trainer.models.emulated import emulated_spec
from trainer.models.units import ModelSpec


class EmulatedBackend(Backend):
    @staticmethod
    def describe(config: Config) -> ModelSpec:
        return emulated_spec(config.model)

    def attention_name(self) -> str:
        return "none"
