"""The interface of a loss."""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

from trainer.config.schema import LossConfig

Tensor = Any  # torch's, which planning must not import
Z_LOSS = "z_loss"  # the name of its metric


class Targets(NamedTuple):
    """What the data says about some of a microbatch's tokens. Each tensor has a value for each.

    A token that documents share is here once for each that trains it, so no loss knows of sharing.
    """

    supervised: Tensor
    documents: Tensor  # numbered from 0 in the microbatch. One document's tokens may lie apart

    def run(self, tokens: slice) -> "Targets":
        return Targets(*(column[tokens] for column in self))

    def document_sums(self, values: Tensor) -> Tensor:
        """Sum the tokens' values over each document. It needs a whole microbatch.

        Zeros follow the last document, so that the shape does not depend on the data.
        """
        return values.new_zeros(len(values)).index_add(0, self.documents, values)


class Loss(ABC):
    """A step's loss is the total of `sum` over its tokens, divided by the total of `divisor`.

    A token's weight is the factor between its gradient and the one that cross-entropy gives it.
    Where that depends on the example, which is a document, the loss is given whole documents.
    Otherwise it is given any run of tokens. A weight that depends on nothing is 1.
    """

    weight_depends_on: Literal["nothing", "token", "example"]
    metric_names: tuple[str, ...] = ()
    # Of the squared logsumexp, which joins the gradient but not `sum`. It needs weights of 1.
    z_weight = 0.0

    def __init__(self, config: LossConfig) -> None:
        self.config = config

    @abstractmethod
    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """`logprobs` has each label's log-probability, and 0 for a token that is not supervised."""

    @abstractmethod
    def divisor(self, targets: Targets) -> Tensor:
        """Count what the loss is the mean over."""

    def metrics(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return a sum for each of `metric_names`. It is divided as the loss is."""
        return {}
