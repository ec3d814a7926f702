"""The mean over examples of the user's function."""

from trainer.config.schema import LossConfig
from trainer.losses.loss import Loss, Targets, Tensor


class Custom(Loss):
    weight_depends_on = "example"

    def __init__(self, config: LossConfig) -> None:
        super().__init__(config)
        self.record_columns = tuple(config.columns)

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        raise NotImplementedError
