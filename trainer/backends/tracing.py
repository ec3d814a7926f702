"""Runs a model on tensors that have shapes but no values, and shows its operations to observers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GROUPED_MM = torch.ops.aten._grouped_mm


class Operation(NamedTuple):
    """One call of an operator of ATen."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.result)

    def argument(self, name: str) -> Any:
        """The value that was given by position or by name, or None."""
        names = (argument.name for argument in self.func._schema.arguments)
        return (dict(zip(names, self.args, strict=False)) | self.kwargs).get(name)


Observer = Callable[[Operation], None]


class Tracer(TorchDispatchMode):
    """Enter it before any other mode that must see grouped products, since it runs none."""

    def __init__(self, *observers: Observer) -> None:
        super().__init__()
        self._observers = observers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = _blank_grouped_product if func.overloadpacket is GROUPED_MM else func
        operation = Operation(func, args, kwargs, run(*args, **kwargs))
        for observe in self._observers:
            observe(operation)
        return operation.result


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def grouped_flops(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    """Each row of the first operand meets one group's matrix. torch counts no work for that."""
    return 2 * a.numel() * b[-1] // (a[0] if len(a) == 3 and len(b) == 2 else 1)


def _blank_grouped_product(
    a: Tensor, b: Tensor, offs: Any = None, *others: Any, **options: Any
) -> Tensor:
    """Without values, torch knows the shape of a grouped product only in bf16."""
    shape = (a.shape[-2], b.shape[-1])
    if a.dim() != b.dim():
        return a.new_empty(shape)
    groups = len(a) if a.dim() == 3 else len(offs)
    return a.new_empty(groups, *shape)
