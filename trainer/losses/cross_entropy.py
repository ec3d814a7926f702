"""The mean over the supervised tokens of the label's negative log-probability."""

from trainer.config.schema import LossConfig
from trainer.losses.loss import Z_LOSS, Loss, Targets, Tensor


class CrossEntropy(Loss):
    weight_depends_on = "nothing"
    takes_rows = True

    def __init__(self, config: LossConfig) -> None:
        super().__init__(config)
        self.z_weight = config.z_weight
        self.metric_names = (Z_LOSS,) if config.z_weight else ()

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return -logprobs.sum()
