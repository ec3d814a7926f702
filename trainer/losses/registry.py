"""The options of the group `loss`."""

from trainer.config.schema import LossConfig
from trainer.losses.cross_entropy import CrossEntropy
from trainer.losses.loss import Loss

LOSSES: dict[str, type[Loss]] = {"cross_entropy": CrossEntropy}


def loss_of(config: LossConfig) -> Loss:
    return LOSSES[config.kind](config)
