"""Direct preference optimization: a reward is the log-probability gained over the reference."""

from trainer.losses.loss import REFERENCE, Targets, Tensor
from trainer.losses.pairs import PairLoss, mean_logprobs


class Dpo(PairLoss):
    reference = "first_weights"

    def chance_value(self, uniform_loss: float) -> float:
        return super().chance_value(uniform_loss) + self.config.sft_weight * uniform_loss

    def rewards(self, logprobs: Tensor, targets: Targets) -> Tensor:
        gained = targets.document_sums(logprobs) - targets.document_column(REFERENCE)
        return self.config.beta * gained

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        total = super().sum(logprobs, targets)
        if not self.config.sft_weight:
            return total
        chosen = mean_logprobs(logprobs, targets)[::2]
        return total - self.config.sft_weight * chosen.sum()
