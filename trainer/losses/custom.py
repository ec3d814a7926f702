"""The mean over examples of the user's function."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from numbers import Real
from typing import Any

from trainer.config import targets as functions
from trainer.config.schema import LossConfig
from trainer.errors import InputError
from trainer.losses.loss import Loss, Targets, Tensor
from trainer.losses.sums import added, count_of
from trainer.runs.history import is_loss_metric

_KEY = "loss._target_"
_FORM = "Write it as function(logprobs, columns, **args), returning a number or (number, metrics)."
_METRIC_NAME = re.compile(r"\w{1,64}", re.ASCII)


class Custom(Loss):
    weight_depends_on = "example"
    has_open_metrics = True

    def __init__(self, config: LossConfig) -> None:
        super().__init__(config)
        self.record_columns = tuple(config.columns)
        self._shown = f"{_KEY}={config._target_}"

    def check(self) -> None:
        """Only the arguments' names are shown, as their values may be secret."""
        function = self._function
        try:
            inspect.signature(function).bind([], {}, **self.config.args)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self._shown} cannot be called with the loss.args "
                f"[{','.join(map(str, self.config.args))}]: {error}. {_FORM}"
            ) from None

    def chance_value(self, uniform_loss: float) -> float:
        """Its scale is not known, so only a value that is not finite is a divergence."""
        return math.inf

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return self.sum_with_metrics(logprobs, targets)[0]

    def sum_with_metrics(
        self, logprobs: Tensor, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A metric is the mean over the examples that gave it."""
        total = logprobs[:0].sum()  # an example may return a constant
        found: list[dict[str, Tensor]] = []
        for own, columns in _examples(logprobs, targets):
            value, metrics = self._call(own, columns)
            total = total + self._number(value, "the loss", total)
            for name, metric in metrics.items():
                self._check_name(name)
                number = self._number(metric, f"the metric {name}", total).detach()
                found.append({name: number, count_of(name): number.new_ones(())})
        return total, added(found)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return functions.resolve(self.config._target_ or "", _KEY)

    def _call(self, logprobs: list[Tensor], columns: dict[str, Any]) -> tuple[Any, Mapping]:
        function = self._function
        try:
            result = function(logprobs, columns, **self.config.args)
        except Exception as error:
            raise InputError(
                f"{self._shown} failed on an example with {len(logprobs)} document"
                f"{'s' * (len(logprobs) > 1)} and the columns [{','.join(columns)}]. "
                f"{functions.describe_error(error)} Mend it, or loss.columns."
            ) from None
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            return result
        return result, {}

    def _number(self, value: Any, what: str, like: Tensor) -> Tensor:
        if isinstance(value, Real):
            return like.new_full((), float(value))
        if isinstance(value, type(like)) and value.numel() == 1:
            return value.reshape(()).to(like)
        found = type(value).__name__
        if hasattr(value, "shape"):
            found += f" of shape {list(value.shape)}"
        raise InputError(f"{self._shown} returned a {found} for {what}, not one number. {_FORM}")

    def _check_name(self, name: object) -> None:
        if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name) and is_loss_metric(name)):
            raise InputError(
                f"{self._shown} returned a metric called {name!r}. Use a name of up to 64 letters, "
                "digits and _ that no metric of Stagewise's has under train/ or eval/."
            )


def _examples(logprobs: Tensor, targets: Targets) -> Iterator[tuple[list[Tensor], dict[str, Any]]]:
    """Yield each example's log-probabilities, a tensor for each document, with its columns."""
    examples = targets.examples
    assert examples

    def by_document(values: Tensor) -> list[Tensor]:
        """They are copies, so that the function may write to them."""
        pieces = values.index_select(0, examples.order).split(examples.lengths)
        return [piece.clone() for piece in pieces]

    documents = by_document(logprobs)
    of_tokens = {name for names in examples.column_names for name in names.of_tokens}
    token_columns = {name: by_document(targets.columns[name]) for name in of_tokens}
    columns = {name: targets.document_column(name) for name in targets.columns}
    ends = accumulate(examples.sizes)
    for size, end, names in zip(examples.sizes, ends, examples.column_names, strict=True):
        own = slice(end - size, end)
        found = {name: columns[name][own].clone() for name in names.of_documents}
        yield documents[own], found | {name: token_columns[name][own] for name in names.of_tokens}
