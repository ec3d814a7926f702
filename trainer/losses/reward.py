"""A reward model. Each document has one target, for which the head gives a score."""

import math

from trainer.losses.loss import Targets, Tensor
from trainer.losses.pairs import PairLoss


class Reward(PairLoss):
    head = "score"
    explodes_at = 10.0  # a few pairs that a sure model gets wrong take it far above chance

    def chance_value(self, uniform_loss: float) -> float:
        return math.log(2)

    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return targets.document_sums(logprobs)
