"""Makes a plain step round anew, which shows how far rounding alone can move its results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.nn import matmul
from trainer.verify.comparison import Step

_SEEDS = 8
# Of the weights. In bf16 more would add to the error, and fewer leave the first layer's as it was.
_NUDGED_SHARES = {"fp32": 1.0, "bf16": 1 / 16}


def nudged(weight: Tensor, precision: str, generator: torch.Generator) -> Tensor:
    """Move a share of the values by their last bit, so that all that follows rounds anew."""
    share = _NUDGED_SHARES[precision]
    draws = torch.rand(weight.shape, generator=generator)
    towards = torch.where(draws < share / 2, 2 * weight, 0)
    return torch.where(draws < share, weight.nextafter(towards), weight)


def samples(step: Callable[[int], Step], precision: str, device: torch.device) -> Iterator[Step]:
    """Take a step again for each seed of the nudges, on each library that the mesh multiplies with.

    oneDNN sums a row in runs of 1,024 terms, and MKL in runs of a few hundred. After one of a
    trained model's huge activations, the longer run loses bits of more small terms.
    """
    for seed in range(_SEEDS):
        if precision == "fp32" and device.type == "cpu" and matmul.prefers_onednn():
            yield _on_onednn(step, seed)
        yield step(seed)


def _on_onednn(step: Callable[[int], Step], seed: int) -> Step:
    with _ProductsByOnednn():
        return step(seed)


class _ProductsByOnednn(TorchDispatchMode):
    """It does not call the mesh's own product, since a fault there would widen the tolerance."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not kwargs:
            *bias, left, right = args
            if left.is_cpu and left.dtype == torch.float32 and left.numel() and right.numel():
                product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
                return sum(bias, product)
        return func(*args, **(kwargs or {}))
