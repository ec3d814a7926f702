"""A loss and its metrics, summed over any number of microbatches, ranks and batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

LOSS = "loss"
_COUNT = "/count"


def count_of(metric: str) -> str:
    """Name the sum by which a metric is divided, if it is not the mean over what the loss is."""
    return metric + _COUNT


@dataclass(frozen=True)
class LossSums:
    loss: float = 0.0
    divisor: int = 0  # it is 0 if there was nothing to learn from
    metrics: Mapping[str, float] = field(default_factory=dict)

    def __add__(self, other: "LossSums") -> "LossSums":
        metrics = added([self.metrics, other.metrics])
        return LossSums(self.loss + other.loss, self.divisor + other.divisor, metrics)

    def means(self) -> dict[str, float]:
        """Return the loss and each metric by name. A mean over nothing is left out."""
        sums = {LOSS: self.loss, **self.metrics}
        return {
            name: total / count
            for name, total in sums.items()
            if not name.endswith(_COUNT) and (count := sums.get(count_of(name), self.divisor))
        }


def added(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up numbers or tensors by their names."""
    totals: dict[str, Any] = {}
    for part in parts:
        totals |= {name: totals.get(name, 0) + value for name, value in part.items()}
    return totals
