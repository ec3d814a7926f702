"""A plain twin of each loss. It imports nothing from Stagewise."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class PlainLoss(NamedTuple):
    """`terms` gets a batch's log-probabilities end to end, with 0 where there is no label."""

    terms: Callable[[Tensor, Any], Tensor]
    divisor: Callable[[Any], int]  # a batch's share


PLAIN_LOSSES = {
    "cross_entropy": PlainLoss(
        terms=lambda logprobs, batch: -logprobs,
        divisor=lambda batch: int((batch.labels >= 0).sum()),
    ),
}


class Oracle(NamedTuple):
    forward: Callable[[Mapping[str, Tensor], Any], Tensor]
    loss: PlainLoss | None  # None where `forward` gives the model's own loss

    def losses(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The terms of the loss's sum."""
        outputs = self.forward(weights, batch)
        return self.loss.terms(outputs, batch) if self.loss else outputs
