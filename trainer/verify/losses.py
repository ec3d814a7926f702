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
    # For each token in turn, its label's log-probability and its logits' logsumexp, or two zeros.
    forward: Callable[[Mapping[str, Tensor], Any], Tensor]
    loss: PlainLoss | None  # None where `forward` gives the model's own loss

    def losses(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The terms of the loss's sum."""
        return self.losses_and_z(weights, batch)[0]

    def losses_and_z(self, weights: Mapping[str, Tensor], batch: Any) -> tuple[Tensor, Tensor]:
        """Also return the z-loss's sum."""
        outputs = self.forward(weights, batch)
        if not self.loss:
            return outputs, outputs.new_zeros(())
        logprobs, logsumexp = outputs.view(-1, 2).unbind(1)
        return self.loss.terms(logprobs, batch), logsumexp.square().sum()
