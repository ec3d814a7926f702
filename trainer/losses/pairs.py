"""What the losses on pairs share: the Bradley-Terry model of a preference between two rewards."""

import math
from abc import abstractmethod

from trainer.losses.loss import ACCURACY, Loss, Targets, Tensor

CHOSEN_REWARD = "chosen_reward"
REJECTED_REWARD = "rejected_reward"


class PairLoss(Loss):
    """The mean over pairs of -log sigmoid(chosen reward - rejected reward - margin)."""

    weight_depends_on = "example"
    example = "pair"
    metric_names = (ACCURACY, CHOSEN_REWARD, REJECTED_REWARD)
    explodes_at = 10.0  # a few pairs that a sure model gets wrong take it far above chance
    margin = 0.0

    def chance_value(self, uniform_loss: float) -> float:
        return self.margin + math.log1p(math.exp(-self.margin))

    @abstractmethod
    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """Return each document's reward. Chosen and rejected documents alternate."""

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        chosen, rejected = self.rewards(logprobs, targets).view(-1, 2).unbind(1)
        shortfall = self.margin - (chosen - rejected)
        return shortfall.logaddexp(shortfall.new_zeros(())).sum()

    def metrics(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        chosen, rejected = self.rewards(logprobs, targets).view(-1, 2).unbind(1)
        return {
            ACCURACY: (chosen > rejected).sum(),
            CHOSEN_REWARD: chosen.sum(),
            REJECTED_REWARD: rejected.sum(),
        }


def mean_logprobs(logprobs: Tensor, targets: Targets) -> Tensor:
    """Return the mean over each document's targets."""
    return targets.document_sums(logprobs) / targets.document_sums(targets.supervised)
