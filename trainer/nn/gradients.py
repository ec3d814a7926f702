"""Weight gradients go straight into fp32 accumulators."""

from collections.abc import Sequence
from itertools import pairwise

import torch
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


def rows_of(param: Tensor, start: int, stop: int) -> Tensor:
    """Some rows of a parameter, as a parameter that shares its values and its accumulator.

    They may go on past its end, into the parameters that follow it in a flat buffer.
    """

    def view(whole: Tensor) -> Tensor:
        offset = whole.storage_offset() + start * whole.stride(0)
        return whole.detach().as_strided((stop - start, *whole.shape[1:]), whole.stride(), offset)

    rows = view(param).requires_grad_(param.requires_grad)
    if param.requires_grad:
        vars(rows)["accumulator"] = view(accumulator(param))
    return rows


def joined(params: Sequence[Tensor]) -> Tensor | None:
    """The parameters as one, if they and any accumulators lie end to end in memory."""
    totals = [accumulator(param) for param in params if param.requires_grad]
    if 0 < len(totals) < len(params):
        return None
    for first, second in (*pairwise(params), *pairwise(totals)):
        follows = second.storage_offset() == first.storage_offset() + first.numel()
        if not (follows and first.untyped_storage() is second.untyped_storage()):
            return None
    return rows_of(params[0], 0, sum(map(len, params)))


def lay_end_to_end(params: Sequence[Tensor]) -> None:
    """Give parameters outside a store the flat buffers and accumulators that it would give them."""
    params = sorted(params, key=Tensor.dim, reverse=True)
    if params:
        flat = torch.cat([p.detach().flatten() for p in params])
        sizes = [p.numel() for p in params]
        totals = torch.zeros_like(flat, dtype=torch.float32).split(sizes)
        for param, values, total in zip(params, flat.split(sizes), totals, strict=True):
            param.data = values.view_as(param)
            attach_accumulator(param, total.view_as(param))
