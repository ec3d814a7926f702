"""The interface of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from trainer.config.schema import LossConfig
from trainer.losses.sums import LOSS

Tensor = Any  # torch's, which planning must not import

# The metrics that more than one file names.
Z_LOSS = "z_loss"
ACCURACY = "accuracy"  # of the targets, or of the pairs
CROSS_ENTROPY = "cross_entropy"  # it shows a broken model where the loss may not

# The columns that Stagewise fills.
ADVANTAGE = "advantage"  # of a rollout
SAMPLER_LOGPROBS = "logprobs"  # of a rollout's trained tokens, if the data has them
REFERENCE = "reference"  # a document's summed log-probability under the run's first weights
TEACHER_IDS = "teacher_ids"  # for each trained token, the teacher's top k
TEACHER_LOGPROBS = "teacher_logprobs"


def sums_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """Sum the values in each of `count` groups, in the same order on every call."""
    zeros = values.new_zeros(count, *values.shape[1:])
    if values.is_cuda:  # `index_add` uses atomics there, and this sorts. On a CPU it is the reverse
        return zeros.index_put((groups,), values, accumulate=True)
    return zeros.index_add(0, groups, values)


class ColumnNames(NamedTuple):
    """The columns that one example has."""

    of_documents: tuple[str, ...]
    of_tokens: tuple[str, ...]


class Examples(NamedTuple):
    """A microbatch's documents: example by example, and each in the order given."""

    sizes: list[int]  # the documents of each example
    lengths: list[int]  # the targets of each document
    order: Tensor  # sorts the targets by document, and then by position
    firsts: Tensor  # each document's first target
    column_names: list[ColumnNames]


class Targets(NamedTuple):
    """What the data says about some of a microbatch's tokens. Each tensor has a row for each.

    A token that documents share is here once for each that trains it, so no loss knows of sharing.
    """

    supervised: Tensor
    documents: Tensor  # numbered from 0 in the microbatch. One document's tokens may lie apart
    columns: Mapping[str, Tensor] = MappingProxyType({})  # a document's value is in all its rows
    examples: Examples | None = None  # only for a whole microbatch of a tree

    def run(self, tokens: slice) -> "Targets":
        columns = {name: values[tokens] for name, values in self.columns.items()}
        return Targets(self.supervised[tokens], self.documents[tokens], columns)

    def document_sums(self, values: Tensor) -> Tensor:
        """Sum the tokens' values over each document, in fp64. It needs a whole microbatch."""
        count = len(self.examples.lengths) if self.examples else len(values)
        return sums_by(self.documents, values.double(), count)

    def document_column(self, name: str) -> Tensor:
        assert self.examples
        return self.columns[name].index_select(0, self.examples.firsts)


class Loss(ABC):
    """A step's loss is the total of `sum` over its tokens, divided by the total of `divisor`.

    A token's weight is the factor between its gradient and the one that cross-entropy gives it.
    Where that depends on the example, the loss is given whole examples. Otherwise it is given any
    run of tokens. A weight that depends on nothing is 1.

    The attributes describe the loss to the data and the planner. Making one imports nothing.
    """

    weight_depends_on: Literal["nothing", "token", "example"]
    # A chat's or a text's documents; a chosen and then a rejected one; or one for each rollout.
    example: Literal["documents", "pair", "group"] = "documents"
    takes_rows = False  # otherwise text, too, is read as examples and laid out as a tree
    record_columns: tuple[str, ...] = ()  # the records' own fields that become columns
    reference: Literal["first_weights", "teacher"] | None = None  # whose outputs become columns
    head: Literal["vocabulary", "score"] = "vocabulary"
    skipped_without: str | None = None  # where this column is 0, a document is not computed
    metric_names: tuple[str, ...] = ()
    has_open_metrics = False  # whether their names are known only once they are computed
    counts_correct = False  # whether the head adds ACCURACY
    # A run has diverged when this metric is so many times its value by chance and its first value.
    judged_by = LOSS
    explodes_at = 2.0
    # Of the squared logsumexp, which joins the gradient but not `sum`. It needs weights of 1.
    z_weight = 0.0

    def __init__(self, config: LossConfig) -> None:
        self.config = config

    @property
    def needs_whole_examples(self) -> bool:
        return self.weight_depends_on == "example"

    def check(self) -> None:  # noqa: B027
        """Refuse a loss that cannot be computed, before any rank starts."""

    def chance_value(self, uniform_loss: float) -> float:
        """Return `judged_by` for a model that knows nothing, given its cross-entropy."""
        return uniform_loss

    @abstractmethod
    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """`logprobs` has each label's log-probability, and 0 for a token that is not supervised."""

    def divisor(self, targets: Targets) -> Tensor:
        """Count what the loss is the mean over: the examples if it needs them, or the targets."""
        if self.needs_whole_examples and targets.examples:
            return len(targets.examples.sizes)
        return targets.supervised.sum()

    def metrics(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return a sum for each of `metric_names`. It is divided as the loss is, or by the sum
        under its `count_of`."""
        return {}

    def sum_with_metrics(
        self, logprobs: Tensor, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return self.sum(logprobs, targets), self.metrics(logprobs.detach(), targets)
