"""Group relative policy optimization: PPO's clipped objective, as a mean over answer tokens."""

import math

from trainer.losses.loss import ADVANTAGE, CROSS_ENTROPY, SAMPLER_LOGPROBS, Loss, Targets, Tensor
from trainer.losses.sums import count_of

CLIP_FRACTION = "clip_fraction"


class Grpo(Loss):
    weight_depends_on = "token"
    example = "group"
    skipped_without = ADVANTAGE
    metric_names = (CLIP_FRACTION, CROSS_ENTROPY, count_of(CROSS_ENTROPY))
    judged_by = CROSS_ENTROPY  # the loss lies around 0, however good or broken the model is

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        log_ratios = _log_ratios(logprobs, targets)
        return -(self._clipped(log_ratios, targets).exp() * targets.columns[ADVANTAGE]).sum()

    def metrics(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        log_ratios = _log_ratios(logprobs, targets)
        return {
            CLIP_FRACTION: (self._clipped(log_ratios, targets) != log_ratios).sum(),
            CROSS_ENTROPY: -logprobs.sum(),
            count_of(CROSS_ENTROPY): targets.supervised.sum(),
        }

    def _clipped(self, log_ratios: Tensor, targets: Targets) -> Tensor:
        """A ratio is bounded only on the side to which its advantage pushes it.

        Bounding it before `exp` keeps a ratio that overflows out of the gradient.
        """
        advantages = targets.columns[ADVANTAGE]
        lowest = math.log1p(-self.config.clip[0]) if self.config.clip[0] < 1 else -math.inf
        highest = math.log1p(self.config.clip[-1])
        return log_ratios.clamp(max=highest).where(advantages > 0, log_ratios.clamp(min=lowest))


def _log_ratios(logprobs: Tensor, targets: Targets) -> Tensor:
    """Where the sampler's log-probability is not known, the ratio is 1 and has its gradient."""
    sampler = targets.columns.get(SAMPLER_LOGPROBS, logprobs).detach()
    return logprobs - logprobs.detach().where(sampler.isnan(), sampler)
