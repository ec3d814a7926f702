"""Runs the fused kernels in place of the modules that `find` has marked."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from trainer.backends.transformers.mixing.running import RUNNING
from trainer.models.blocks.fusion import RMS_NORM, Fusion
from trainer.nn import fused
from trainer.nn.norm import FusedRmsNorm


def plain(fusion: Fusion, x: Tensor, other: Tensor) -> Tensor:
    """A kernel's formula. `other` is a norm's weight, or the up projection's result."""
    if fusion.function != RMS_NORM:
        return fused.activate(x, fusion.function) * other
    scale = (x.float().square().mean(-1, keepdim=True) + fusion.eps).rsqrt()
    return (x * scale * (other.float() + fusion.offset)).to(x.dtype)


# A call through the active mode runs outside that mode, which the compiler must not see.
@wrap_torch_function(lambda fusion, x, other: (x,))
def kernel(fusion: Fusion, x: Tensor, other: Tensor) -> Tensor:
    """The same as `plain`. The compiler sees only contiguous rows, whatever the layout."""
    if fusion.function != RMS_NORM:
        return _Gated.apply(_rows(x), _rows(other), fusion.function).view(x.shape)
    # The result lies in memory as the input does, since the library may take views of it.
    order = [*sorted(range(x.dim() - 1), key=x.stride, reverse=True), x.dim() - 1]
    x = x.permute(order)
    gain = other.float() + fusion.offset if fusion.offset else other
    y = FusedRmsNorm.apply(_rows(x), gain, fusion.eps)[0]
    return y.view(x.shape).movedim(tuple(range(x.dim())), tuple(order))


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return fused.gated(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *fused.gated_backward(grad.contiguous(), *ctx.saved_tensors, ctx.activation), None


def fused_rows(fusion: Fusion, dtype: torch.dtype, args: Any, kwargs: Any) -> int:
    """The rows that a call of the module gives the kernel, or 0 if the library's code takes it.

    Another type, or a single row, would be compiled anew.
    """
    if kwargs or len(args) != 1 or args[0].dtype != dtype:
        return 0
    *sizes, width = args[0].shape
    rows = torch.Size(sizes).numel()
    return rows if rows > 1 and (fusion.maps or width == fusion.width) else 0


def fuse(layer: nn.Module, fusions: Iterable[Fusion], dtype: torch.dtype) -> None:
    for fusion in fusions:
        module = layer.get_submodule(fusion.path)
        vars(module)["forward"] = partial(_forward, fusion, dtype, module, module.forward)


def _forward(
    fusion: Fusion,
    dtype: torch.dtype,
    module: Any,
    library: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not fused_rows(fusion, dtype, args, kwargs):
        return library(*args, **kwargs)
    (x,) = args
    if fusion.function == RMS_NORM:
        return kernel(fusion, x, module.weight)
    gate, up, down = map(module.get_submodule, fusion.maps)
    return down(kernel(fusion, gate(x), up(x)))


def watch_rows(layer: nn.Module, fusions: Iterable[Fusion], dtype: torch.dtype) -> dict[str, float]:
    """As the layer runs, the result gets by path each module's `fused_rows` for a token."""
    rows: dict[str, float] = defaultdict(float)

    def note(fusion: Fusion, module: nn.Module, args: Any, kwargs: Any) -> None:
        share = fused_rows(fusion, dtype, args, kwargs) / RUNNING.get().batch.tokens.numel()
        rows[fusion.path] = max(rows[fusion.path], share)

    for fusion in fusions:
        module = layer.get_submodule(fusion.path)
        module.register_forward_pre_hook(partial(note, fusion), with_kwargs=True)
    return rows


def probe(
    fusion: Fusion, tokens: int, dtype: torch.dtype, device: torch.device, compiled: bool
) -> list[Tensor]:
    """The result and the gradients on random rows, by the very variant that training runs."""
    generator = torch.Generator(device).manual_seed(0)
    shape = (max(2, round(tokens * fusion.rows)), fusion.width)
    random = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    x = random(shape, requires_grad=True)
    if fusion.function == RMS_NORM:
        other = random(shape[1:], requires_grad=fusion.is_trained)
    else:
        other = random(shape, requires_grad=True)
    with torch.enable_grad():
        y = (kernel if compiled else plain)(fusion, x, other)
    leaves = [leaf for leaf in (x, other) if leaf.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, random(shape))]
