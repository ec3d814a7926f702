"""The learning rate as a function of the step."""

import math
from bisect import bisect_left
from dataclasses import replace

from trainer.checkpoint.retention import resumed_configs
from trainer.config.schema import Config, OptimConfig

_WARMUP_FRACTION = 0.01


def with_warmup(config: Config) -> Config:
    """Settle `optim.warmup_fraction=auto`. A resumed run keeps its warm-up, or its lack of one."""
    optim = config.optim
    if optim.warmup_fraction is not None:
        return config
    if optim.warmup_steps:
        return replace(config, optim=replace(optim, warmup_fraction=0.0))
    optim = replace(optim, warmup_fraction=_WARMUP_FRACTION)
    if earlier := resumed_configs(config):
        then = earlier[0].optim
        optim = replace(optim, warmup_steps=then.warmup_steps, warmup_fraction=then.warmup_fraction)
    return replace(config, optim=optim)


def batch_factor(optim: OptimConfig, global_batch_size: int) -> float:
    power = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[optim.lr_scaling]
    return (global_batch_size / (optim.reference_batch_size or global_batch_size)) ** power


def warmup_steps(optim: OptimConfig, last_step: int) -> int:
    """A fraction is one of the schedule's steps, so a run with `decay_steps` can be extended."""
    assert optim.warmup_fraction is not None, "the warm-up is not settled yet"
    return optim.warmup_steps or round(optim.warmup_fraction * (optim.decay_steps or last_step))


def learning_rate(optim: OptimConfig, step: int, last_step: int, global_batch_size: int) -> float:
    """Steps count from 1. The rate is `min_lr` once `decay_steps` steps are done."""
    factor = batch_factor(optim, global_batch_size)
    warmup = warmup_steps(optim, last_step)
    if step <= warmup:
        return factor * optim.lr * step / warmup
    length = max(1, (optim.decay_steps or last_step) - warmup)
    done = min(1.0, (step - 1 - warmup) / length)
    left = {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "wsd": min(1.0, (1 - done) / optim.decay_fraction),
    }[optim.lr_decay]
    return factor * (optim.lr * left + optim.min_lr * (1 - left))


def rate_notices(optim: OptimConfig, steps: range, global_batch_size: int) -> list[str]:
    """Say what a user may not expect of the rate in `steps`, which reach to the end of the run."""
    notices = []
    if (factor := batch_factor(optim, global_batch_size)) != 1:
        warmup = warmup_steps(optim, steps[-1])
        notices.append(
            f"optim.lr_scaling={optim.lr_scaling} takes the learning rate from {optim.lr:g} to "
            f"{optim.lr * factor:.3g}, for a global batch of {global_batch_size} against "
            f"{optim.reference_batch_size}, after {warmup} steps of warm-up."
        )

    def is_zero(step: int) -> bool:
        return learning_rate(optim, step, steps[-1], global_batch_size) == 0

    if idle := steps[bisect_left(steps, True, key=is_zero) :]:
        cause = "optim.lr is 0. Set a rate above 0."
        if optim.lr:
            cause = (
                f"the decay ends at optim.decay_steps={optim.decay_steps}. "
                f"Set optim.decay_steps={steps[-1]}, or an optim.min_lr above 0."
            )
        notices.append(
            f"Warning: from step {idle[0]} to step {idle[-1]} the learning rate is 0 and the "
            f"model learns nothing, because {cause}"
        )
    return notices
