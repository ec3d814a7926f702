"""A reward model. Each document has one target, for which the head gives a score."""

from trainer.losses.loss import Targets, Tensor
from trainer.losses.pairs import PairLoss


class Reward(PairLoss):
    head = "score"

    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return targets.document_sums(logprobs)
