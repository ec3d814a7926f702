"""Checks of a user's model that need no values, since planning runs it on the meta device."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.nn.batch import Batch

_SUM_REDUCTION = 2  # how ATen's losses spell reduction="sum"
_KEEP_SCALE = (
    *("_to_copy", "clone", "neg", "abs", "mean", "clamp", "clamp_min", "masked_fill"),
    *("gather", "index"),
)


def blank_batch(sequences: int, seq_len: int) -> Batch:
    size = (sequences, seq_len)
    tokens, labels, positions = (torch.zeros(size, dtype=torch.long, device="meta") for _ in "tlp")
    return Batch(tokens, labels, positions)


class _Writes(TorchDispatchMode):
    """Records the storages that operations write to."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name, value in _named_arguments(func, args, kwargs).items():
            alias = next(a.alias_info for a in func._schema.arguments if a.name == name)
            if alias and alias.is_write:
                self.storages.update(tensor.untyped_storage() for tensor in _tensors(value))
        return func(*args, **kwargs or {})


def changing_buffer(module: nn.Module, forward: Callable[[], object]) -> str | None:
    """The name of a buffer or frozen parameter that `forward` changes.

    Call this after a first forward pass, in which a unit may fill its caches.
    """

    def constants() -> Iterator[tuple[str, torch.UntypedStorage]]:
        frozen = [(name, p) for name, p in module.named_parameters() if not p.requires_grad]
        return ((name, t.untyped_storage()) for name, t in (*module.named_buffers(), *frozen))

    for name, layer in module.named_modules():
        # The operation behind these layers does not declare that it writes their statistics.
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            return f"{name}.running_mean".lstrip(".")
    before = dict(constants())
    with _Writes() as writes:
        forward()
    changed = (n for n, now in constants() if now is not before.get(n) or now in writes.storages)
    return next(changed, None)


class _Scales(TorchDispatchMode):
    """Follows the rough size of each tensor's values through sums, products and quotients.

    A sum over n values is n times as large as they are. NaN means that the size is not known.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scales: dict[torch.UntypedStorage, float] = {}  # so views share theirs

    def of(self, value: Any) -> float:
        if isinstance(value, Tensor):
            return self._scales.get(value.untyped_storage(), 1.0)
        return abs(value) if isinstance(value, int | float) else math.nan

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs = _tensors(args)
        outputs = _tensors(result)
        name = func.overloadpacket.__name__.removesuffix("_")
        if inputs and outputs and outputs[0].numel() and not func.is_view and "view" not in name:
            given = _named_arguments(func, args, kwargs)
            self._scales[outputs[0].untyped_storage()] = self._scale(name, given, outputs[0])
        return result

    def _scale(self, name: str, given: dict[str, Any], output: Tensor) -> float:
        inputs = _tensors(list(given.values()))
        first, second, *_ = [*map(self.of, given.values()), math.nan]
        reduced = inputs[0].numel() / output.numel()
        if "reduction" in given or "loss" in name:
            return reduced if given.get("reduction") == _SUM_REDUCTION else 1.0
        if name in ("sum", "nansum", "count_nonzero"):
            return first * reduced
        if name in ("add", "sub", "rsub"):
            return first + second
        if name == "mul":
            return first * second
        if name in ("div", "reciprocal"):
            above, below = (first, second) if name == "div" else (1.0, first)
            return above / below if below else math.nan
        if name == "copy":
            return second
        if name in ("cat", "stack"):
            return sum(self.of(tensor) * tensor.numel() for tensor in inputs) / output.numel()
        if name in _KEEP_SCALE:
            return first
        if "softmax" in name or name.endswith("_like") or name.startswith("new_"):
            return 1.0
        if output.numel() == 1 or (reduced > 1 and output.shape[-1] == 1) or name == "mv":
            return math.nan  # this may be a sum in disguise, such as a dot product
        return max(map(self.of, inputs), key=lambda scale: (math.isnan(scale), scale))


def loss_growth(head: nn.Module, seq_len: int, hidden: int) -> tuple[bool, bool]:
    """Whether the loss grows in proportion to the number of sequences, and to their length.

    Where that cannot be told, it is taken to do so.
    """

    def per_token(sequences: int, length: int) -> float:
        x = torch.empty(sequences, length, hidden, device="meta")
        batch = blank_batch(sequences, length)
        try:
            with _Scales() as scales:
                return scales.of(head(x, batch)) / (sequences * length)
        except Exception:  # a unit may work for one size only
            return math.nan

    # The sizes are large, so that constants such as the zero that starts a sum count for little.
    usual, more, longer = per_token(8, seq_len), per_token(32, seq_len), per_token(8, 4 * seq_len)
    with_count, with_length = (not (n < usual / 2 or n > usual * 2) for n in (more, longer))
    return with_count, with_length


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})
