"""The mean over the supervised tokens of the label's negative log-probability."""

from trainer.losses.loss import Loss, Targets, Tensor


class CrossEntropy(Loss):
    weight_depends_on = "nothing"

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return -logprobs.sum()

    def divisor(self, targets: Targets) -> Tensor:
        return targets.supervised.sum()
