"""The options of the group `loss`."""

from trainer.config.schema import LossConfig
from trainer.losses.cross_entropy import CrossEntropy
from trainer.losses.custom import Custom
from trainer.losses.distill import Distill
from trainer.losses.dpo import Dpo
from trainer.losses.grpo import Grpo
from trainer.losses.loss import Loss
from trainer.losses.reward import Reward
from trainer.losses.simpo import Simpo

LOSSES: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropy,
    "dpo": Dpo,
    "simpo": Simpo,
    "reward": Reward,
    "grpo": Grpo,
    "distill": Distill,
    "custom": Custom,
}


def loss_of(config: LossConfig) -> Loss:
    return LOSSES[config.kind](config)
