"""Simple preference optimization: a reward is the answer's mean log-probability."""

from trainer.config.schema import LossConfig
from trainer.losses.loss import Targets, Tensor
from trainer.losses.pairs import PolicyPairLoss, mean_logprobs


class Simpo(PolicyPairLoss):
    def __init__(self, config: LossConfig) -> None:
        super().__init__(config)
        self.margin = config.margin

    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return self.config.beta * mean_logprobs(logprobs, targets)
