"""Direct preference optimization: a reward is the log-probability gained over the reference."""

from trainer.losses.loss import REFERENCE, Targets, Tensor
from trainer.losses.pairs import PolicyPairLoss, chosen_cross_entropy


class Dpo(PolicyPairLoss):
    reference = "first_weights"

    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        gained = targets.document_sums(logprobs) - targets.document_column(REFERENCE)
        return self.config.beta * gained

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        total = super().sum(logprobs, targets)
        if not self.config.sft_weight:
            return total
        return total + self.config.sft_weight * chosen_cross_entropy(logprobs, targets)
