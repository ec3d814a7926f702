"""Lets the library's code compute with 4-bit weights in any way, without stashing them in full."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from trainer.nn.quantized import dense, packed

_ABOUT_THE_SHAPE = ("size", "dim", "numel", "__len__", "is_floating_point", "__hash__")


class _View(NamedTuple):
    """Stands in the stash for a view of a dequantized weight."""

    weight: Tensor
    layout: tuple[Any, ...]


def with_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Call a torch function with the values of any 4-bit weights in place of their stand-ins."""
    if func.__name__ in _ABOUT_THE_SHAPE:
        return func(*args, **kwargs)
    if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
        return attribute
    args, kwargs = tree_map_only(Tensor, _values, (args, kwargs))
    return func(*args, **kwargs)


def stashing_packed() -> saved_tensors_hooks:
    """While this is entered, the backward dequantizes again what autograd would have kept."""
    return saved_tensors_hooks(_stash, _restore)


def _values(tensor: Tensor) -> Tensor:
    if not packed(tensor):
        return tensor
    values = dense(tensor)
    vars(values._base)["source"] = tensor
    return values


def _stash(tensor: Tensor) -> Tensor | _View:
    weight = getattr(tensor._base, "source", None)
    if weight is None:
        return tensor.detach()
    return _View(weight, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def _restore(kept: Tensor | _View) -> Tensor:
    return kept if isinstance(kept, Tensor) else dense(kept.weight).as_strided(*kept.layout)
