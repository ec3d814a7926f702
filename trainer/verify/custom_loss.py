"""Checks on real values that the last unit of a user's model returns a sum over tokens."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.errors import InputError
from trainer.nn.batch import Batch

_TOLERANCE = 0.1  # a sum and a mean differ twofold here


@torch.no_grad()
def check_loss_is_sum(units: Sequence[Callable[[Tensor, Batch], Tensor]], batch: Batch) -> None:
    """It uses the batch's first sequence, with every token supervised and without dropout."""
    *body, head = units
    tokens = batch.tokens[:1]
    labels = batch.labels[:1].where(batch.labels[:1] != IGNORED, tokens)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    hidden = tokens
    for unit in body:
        hidden = unit(hidden, Batch(tokens, labels, positions))

    def loss(span: slice, labels: Tensor = labels, copies: int = 1) -> float:
        def part(whole: Tensor) -> Tensor:
            return torch.cat([whole[:, span]] * copies)

        return head(part(hidden), Batch(part(tokens), part(labels), part(positions))).sum().item()

    def reads_labels(span: slice) -> bool:
        changed = labels.clone()
        changed[:, span] = labels.roll(1, 1)[:, span]
        return not math.isclose(loss(slice(None), changed), whole, rel_tol=1e-6)

    whole = loss(slice(None))
    if not (whole and math.isfinite(whole)):
        return
    twice = loss(slice(None), copies=2)
    if not math.isclose(twice, 2 * whole, rel_tol=_TOLERANCE):
        raise _no_sum(f"{whole:.4g} for one sequence and {twice:.4g} for two copies of it")
    middle = tokens.shape[1] // 2
    halves = slice(middle), slice(middle, None)
    # A head that scores one token of each sequence also gives as much for a half as for the whole.
    if not (middle and all(map(reads_labels, halves))):
        return
    try:
        apart = sum(map(loss, halves))
    except Exception:  # a unit need only work for data.seq_len
        return
    if math.isclose(apart, 2 * whole, rel_tol=_TOLERANCE):
        raise _no_sum(f"{whole:.4g} for one sequence and {apart:.4g} in all for its two halves")


def _no_sum(evidence: str) -> InputError:
    return InputError(
        "The last unit of model._target_ does not return a sum over the supervised tokens: it "
        f"gives {evidence}. Stagewise itself divides by their number. Return the sum, as with "
        'reduction="sum", and do not divide it by a count.'
    )
