"""Leaves out of a step the documents that its loss gives a weight of 0."""

from collections.abc import Sequence

from trainer.data.documents import Example

Step = Sequence[Sequence[Example]]


def without_skipped(step: Step, column: str | None) -> tuple[Step, int]:
    """Return the step without the documents whose `column` is 0, and how many targets those had."""
    if column is None:
        return step, 0

    def computed(example: Example) -> Example:
        kept = example.columns[column] != 0
        return example if kept.all() else example.keeping(kept)

    left = [list(map(computed, sequence)) for sequence in step]
    return left, _targets(step) - _targets(left)


def _targets(step: Step) -> int:
    return sum(int(example.trained_counts.sum()) for sequence in step for example in sequence)
