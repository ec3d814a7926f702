"""Weight gradients go straight into fp32 accumulators."""

from torch import Tensor


def attach_accumulator(param: Tensor, total: Tensor) -> None:
    """From now on `total` also receives whatever autograd itself computes for `param`."""
    vars(param)["accumulator"] = total
    param.register_post_accumulate_grad_hook(_drain)


def accumulator(param: Tensor) -> Tensor:
    return vars(param)["accumulator"]


def _drain(param: Tensor) -> None:
    if param.grad is not None:
        accumulator(param).add_(param.grad)
        param.grad = None
