"""Works out from losses and gradient norms the last step at which a run's weights were sound."""

import math
from dataclasses import dataclass

MOST_SKIPPED_IN_A_ROW = 3
_EXPLODED = 2  # a loss has exploded at this many times that of an untrained model
_LARGE_VOCAB = 2**18  # stands in where a custom model does not give its own


@dataclass
class Health:
    """A step computes with the weights that the step before it left, so it is a test of those."""

    vocab: int | None
    sound_step: int  # the last step whose weights a later step has used with a sound result
    first_loss: float | None = None
    diverged: bool = False
    skipped_in_a_row: int = 0

    @property
    def hopeless(self) -> bool:
        return self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW

    def observe(self, step: int, loss: float, grad_norm: float) -> None:
        skipped = not math.isfinite(loss + grad_norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.first_loss is None and not skipped and grad_norm > 0:
            self.first_loss = loss
        untrained_loss = max(math.log(self.vocab or _LARGE_VOCAB), abs(self.first_loss or loss))
        if self.hopeless or not math.isfinite(loss) or loss > _EXPLODED * untrained_loss:
            self.diverged = True
        elif not skipped and grad_norm > 0:  # weights that overflow a norm give no gradient at all
            self.sound_step, self.diverged = step - 1, False
