"""The mean over the supervised tokens of the label's negative log-probability."""

from trainer.config.schema import LossConfig
from trainer.losses.loss import ACCURACY, Z_LOSS, Loss, Targets, Tensor


class CrossEntropy(Loss):
    weight_depends_on = "nothing"
    takes_rows = True
    counts_correct = True

    def __init__(self, config: LossConfig) -> None:
        super().__init__(config)
        self.z_weight = config.z_weight
        self.metric_names = (ACCURACY, Z_LOSS) if config.z_weight else (ACCURACY,)

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return -logprobs.sum()
