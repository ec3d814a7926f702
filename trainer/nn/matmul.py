"""The three matrix products of a linear map, each on the faster of torch's back ends.

`torch.mm` goes to MKL, which does not use AVX-512 on AMD processors. oneDNN does, and is about
twice as fast on Zen 5. Zen 4 runs those instructions in two halves, so oneDNN gains only a tenth
there, which the copies for a weight's gradient outweigh. On older AMD processors it wins only the
forward of a very wide map, and on Intel's it loses. The choice depends on the processor and the
shapes alone, never on a timing, so a resumed run keeps its bits.
"""

import math
from functools import cache
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Literal["F", "I", "W"]  # the forward, the input's gradient and the weight's

# With fewer, oneDNN's fixed cost of a call outweighs its gain. W also copies and adds.
_FEWEST_MULTIPLICATIONS: dict[str, dict[Product, float]] = {
    "Zen 4": {"F": 2**24, "I": 2**24, "W": math.inf},
    "Zen 5": {"F": 2**21, "I": 2**21, "W": 2**22},
}
_THINNEST = 32  # a thinner product waits for memory
_STREAMED = 2**18  # values. On Zen 5, oneDNN reads so large a matrix faster than MKL
_WIDE = 4096  # outputs
_BLOCK_VALUES = 2**18  # that a weight gradient copies at a time, which keeps them in the cache


@cache
def amd_generation() -> str | None:
    """The kind of AMD processor, if torch has both back ends. Later ones count as Zen 5."""
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not both or "AuthenticAMD" not in (info := Path("/proc/cpuinfo").read_text()):
        return None
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "older"
    return "Zen 4" if "cpu family\t: 25\n" in info else "Zen 5"


@cache
def bf16_uses_onednn() -> bool:
    """Whether torch itself sends this processor's products in bf16 to oneDNN."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def prefers_onednn() -> bool:
    """Whether we send most of this processor's products in fp32 to oneDNN."""
    return amd_generation() in _FEWEST_MULTIPLICATIONS


def _generation_for(x: Tensor) -> str | None:
    real = type(x) is Tensor  # a trace on fake tensors must not depend on the host
    return amd_generation() if real and x.is_cpu and x.dtype == torch.float32 else None


def uses_onednn(x: Tensor, outputs: int, product: Product) -> bool:
    """Whether we send the map of `x` to so many outputs to oneDNN. That is only done in fp32."""
    if not (generation := _generation_for(x)) or min(*x.shape, outputs) < _THINNEST:
        return False
    if generation == "older":
        return product == "F" and outputs >= _WIDE
    return x.numel() * outputs >= _FEWEST_MULTIPLICATIONS[generation][product]


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def forward_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Few rows, as in generation, wait for the matrix to be read."""
    streams = _generation_for(x) == "Zen 5" and 0 < len(x) < _THINNEST <= min(weight.shape)
    if (streams and weight.numel() >= _STREAMED) or uses_onednn(x, len(weight), "F"):
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


def logits_product(x: Tensor, table: Tensor) -> Tensor:
    """`x @ table.T`. For MKL's two gradient products, the tokens come last in memory.

    Rows as long as a vocabulary crowd a few sets of the cache. The table's gradient then takes up
    to three times as long.
    """
    product = _onednn if uses_onednn(x, len(table), "F") else F.linear
    by_mkl = x.is_cpu and x.dtype == torch.float32 and not uses_onednn(x, len(table), "I")
    return product(table, x).T if by_mkl else product(x, table)


def input_gradient(grad: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad @ weight`, added in place to `onto` where that is given."""
    if uses_onednn(grad, weight.shape[1], "I"):
        product = _onednn(grad, weight.T)
        return product if onto is None else onto.add_(product)
    return grad @ weight if onto is None else onto.addmm_(grad, weight)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Add `grad.T @ x` to an fp32 accumulator."""
    if uses_onednn(x, len(total), "W"):
        rows = max(_THINNEST, _BLOCK_VALUES // (2 * len(x) + x.shape[1]))
        for block, columns in zip(total.split(rows), grad.split(rows, 1), strict=True):
            # Transposing straight from rows that lie far apart is slower than this second copy.
            block.add_(_onednn(columns.contiguous().T, x.T))
    elif grad.dtype == total.dtype:
        total.addmm_(grad.T, x)
    elif total.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=total.dtype, out=total)
    else:
        total.add_(grad.T @ x)
