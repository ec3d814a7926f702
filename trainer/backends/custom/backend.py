"""The backend of a user's own modules."""

from collections.abc import Collection

from torch import nn

from trainer.backends.backend import Backend
from trainer.backends.custom.building import users_units
from trainer.backends.custom.describe import custom_spec
from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.nn.state import WeightSource


class CustomBackend(Backend):
    @staticmethod
    def describe(config: Config) -> ModelSpec:
        return custom_spec(config.model, config.data.seq_len)

    def attention_name(self) -> str:
        return "the model's own"

    def initialize(
        self, config: Config, units: Collection[int]
    ) -> tuple[dict[int, nn.Module], WeightSource]:
        return users_units(config.model, config.train.seed, units)
