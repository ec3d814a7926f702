"""What the losses on pairs share: the Bradley-Terry model of a preference between two rewards."""

from abc import abstractmethod

from trainer.losses.loss import ACCURACY, CROSS_ENTROPY, Loss, Targets, Tensor

CHOSEN_REWARD = "chosen_reward"
REJECTED_REWARD = "rejected_reward"


class PairLoss(Loss):
    """The mean over pairs of -log sigmoid(chosen reward - rejected reward - margin)."""

    weight_depends_on = "example"
    example = "pair"
    metric_names: tuple[str, ...] = (ACCURACY, CHOSEN_REWARD, REJECTED_REWARD)
    margin = 0.0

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


class PolicyPairLoss(PairLoss):
    """Its rewards come from the answers' log-probabilities."""

    metric_names = (*PairLoss.metric_names, CROSS_ENTROPY)
    judged_by = CROSS_ENTROPY  # a model that has lost both answers may still rank them right

    def metrics(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        chosen = chosen_cross_entropy(logprobs, targets)
        return super().metrics(logprobs, targets) | {CROSS_ENTROPY: chosen}


def chosen_cross_entropy(logprobs: Tensor, targets: Targets) -> Tensor:
    """Sum each chosen answer's mean over the pairs."""
    return -mean_logprobs(logprobs, targets)[::2].sum()


def mean_logprobs(logprobs: Tensor, targets: Targets) -> Tensor:
    """Return the mean over each document's targets."""
    return targets.document_sums(logprobs) / targets.document_sums(targets.supervised)
