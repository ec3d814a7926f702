"""Works out from losses and gradient norms the last step at which a run's weights were sound."""

import math
from dataclasses import dataclass, field

from trainer.config.schema import LossConfig
from trainer.losses.loss import Loss
from trainer.losses.registry import loss_of

MOST_SKIPPED_IN_A_ROW = 3
_LARGE_VOCAB = 2**18  # stands in where a custom model does not give its own
_CHANCE_TOLERANCE = 1e-3


@dataclass
class Health:
    """A step computes with the weights that the step before it left, so it is a test of those.

    The losses that it is given are values of the metric that the run's loss is `judged_by`.
    """

    vocab: int | None
    sound_step: int  # the last step whose weights a later step has used with a sound result
    first_loss: float | None = None  # the highest with which the run began on any of its data
    diverged: bool = False
    data_from_step: int = 1
    skipped_in_a_row: int = 0
    collapsed: bool = False  # the weights overflow a norm, so the model only guesses uniformly
    loss: Loss = field(default_factory=lambda: loss_of(LossConfig()))

    @property
    def hopeless(self) -> bool:
        return self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW

    def observe(self, step: int, loss: float | None, grad_norm: float) -> bool:
        """Return whether the step was sound. One with no trained token shows nothing."""
        if loss is None:
            return False
        skipped = not math.isfinite(loss + grad_norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        learns = not skipped and grad_norm > 0
        begins_new_data = step == self.data_from_step and not self.diverged
        if learns and (self.first_loss is None or begins_new_data):
            self.first_loss = max(loss, self.first_loss or 0.0, key=abs)
        if grad_norm == 0 and self.first_loss is not None:
            self.collapsed |= math.isclose(loss, self._by_chance, rel_tol=_CHANCE_TOLERANCE)
        elif learns:
            self.collapsed = False
        if self.hopeless or self.collapsed or self._has_exploded(loss):
            self.diverged = True
            return False
        if learns:
            self.sound_step = step - 1
            self.diverged = False
        return learns

    def observe_retest(self, step: int, loss: float | None) -> None:
        """Judge the weights after `step` by their loss on a batch that was sound before.

        That tests the last update, and tells a hard batch from broken weights.
        """
        if loss is not None:
            self.diverged = self.collapsed or self._has_exploded(loss)
        if not self.diverged:
            self.sound_step = step

    @property
    def _by_chance(self) -> float:
        return self.loss.chance_value(math.log(self.vocab or _LARGE_VOCAB))

    def _has_exploded(self, loss: float) -> bool:
        first_loss = loss if self.first_loss is None else self.first_loss
        untrained_loss = max(self._by_chance, abs(first_loss))
        return not math.isfinite(loss) or loss > self.loss.explodes_at * untrained_loss
