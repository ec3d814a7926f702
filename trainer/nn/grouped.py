"""A stack of linear maps, of which each takes its own run of the input's rows."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.nn import matmul
from trainer.nn.linear import Linear
from trainer.parallel.stopwatch import Stopwatch

_ALIGNED_VALUES = 8  # of bf16, as CUDA's grouped kernel needs its matrices
_ROW_STEP = 16
_HOPPER, _BLACKWELL = 9, 10  # on other GPUs `grouped_mm` is a loop that waits for the device


def read_counts(counts: Tensor) -> list[int]:
    """This is the one place where a layer makes the host wait for the device."""
    return counts.flatten().tolist()


def _reaches_onednn(rows: Tensor, outputs: int, product: matmul.Product) -> bool:
    if type(rows) is Tensor and rows.is_cpu and rows.dtype == torch.bfloat16:
        return matmul.bf16_uses_onednn()
    return matmul.uses_onednn(rows, outputs, product)


def _padded(rows: Tensor) -> Tensor:
    """Add rows of zeros, so that oneDNN meets few shapes.

    It generates a kernel for each new one, which takes as long as five of an expert's products.
    The kernels that it keeps would take hundreds of MiB.
    """
    missing = -len(rows) % _ROW_STEP
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows


class Groups:
    """How many rows each expert has. `sizes` is the same on the host, if it is known there."""

    def __init__(self, counts: Tensor, watch: Stopwatch, sizes: list[int] | None = None) -> None:
        self.counts = counts
        self.watch = watch
        self._sizes = sizes

    @cached_property
    def sizes(self) -> list[int]:
        return self._sizes or read_counts(self.counts)

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    def owners(self, rows: int) -> Tensor:
        return torch.repeat_interleave(self.counts, output_size=rows)


class GroupedLinear(Linear):
    """New GPUs have one kernel for all the groups in bf16. Otherwise each is one product."""

    def __init__(
        self, groups: Groups, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> None:
        super().__init__(weight, bias, transposed)
        self.groups = groups

    def _has_kernel(self, x: Tensor) -> bool:
        edges = (*self.weight.shape[1:], self.weight.storage_offset())
        aligned = not any(edge % _ALIGNED_VALUES for edge in edges)
        fits = x.is_cuda and x.dtype == torch.bfloat16 and aligned and len(x) > 0
        return fits and torch.cuda.get_device_capability(x.device)[0] in (_HOPPER, _BLACKWELL)

    def _product(self, x: Tensor, matrices: Tensor) -> Tensor:
        with self.groups.watch.aside("experts"):
            if self._has_kernel(x):
                return F.grouped_mm(x, matrices, offs=self.groups.ends)
            y = x.new_empty(len(x), matrices.shape[2])
            sizes = self.groups.sizes
            for rows, matrix, result in zip(x.split(sizes), matrices, y.split(sizes), strict=True):
                if not len(rows):
                    continue
                if _reaches_onednn(rows, matrix.shape[1], "I"):
                    result.copy_(matmul.input_gradient(_padded(rows), matrix)[: len(rows)])
                else:
                    torch.mm(rows, matrix, out=result)
            return y

    def forward(self, x: Tensor) -> Tensor:
        y = self._product(x, self.matrix().mT)
        return y if self.bias is None else y.add_(self.bias[self.groups.owners(len(x))])

    def add_output(self, x: Tensor, onto: Tensor) -> None:
        onto.add_(self.forward(x))

    def input_gradient(self, grad: Tensor, onto: Tensor | None) -> Tensor:
        product = self._product(grad, self.matrix())
        return product if onto is None else onto.add_(product)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        with self.groups.watch.aside("experts"):
            if self._has_kernel(left):
                product = F.grouped_mm(left.T, right, offs=self.groups.ends)
                if torch.cuda.get_device_capability(left.device)[0] == _BLACKWELL:
                    # That kernel does not write the result of an empty group.
                    product.masked_fill_((self.groups.counts == 0)[:, None, None], 0)
                total.add_(product)
                return
            runs = (each.split(self.groups.sizes) for each in (left, right))
            for own, grad, rows in zip(total, *runs, strict=True):
                if not len(rows):
                    continue
                if _reaches_onednn(rows, len(own), "W"):
                    grad = _padded(grad)
                    rows = _padded(rows)
                matmul.add_weight_gradient(own, grad, rows)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        """A product adds in a fixed order, which CUDA's `index_add_` does not."""
        experts = torch.arange(len(self.weight), device=grad.device)
        return (experts[:, None] == self.groups.owners(len(grad))).float() @ grad.float()
