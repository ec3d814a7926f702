"""The pure functions between the products, which `model.compile` turns into one kernel each.

They are the same source for CPUs and GPUs. Every tensor has a row for each token, except the
weights and RoPE's tables. Whole units cannot be compiled, since they defer their weight gradients.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

# The compiler may not choose among kernels by timing them, or the bits would depend on chance.
OPTIONS: dict[str, Any] = {
    "deterministic": True,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
}
_MOST_VARIANTS = 64  # of one function, such as for each precision and each layout in memory
_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}


@cache
def build(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=OPTIONS)


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile it at its first call, for any number of tokens and of positions."""

    @wraps(function)
    def call(*args: Any) -> Any:
        args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        for arg in args:
            if isinstance(arg, Tensor) and arg.dim() >= 2:
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        # Each thread has its own settings, and a GPU's backward has a thread of its own.
        torch._dynamo.config.recompile_limit = _MOST_VARIANTS
        with torch.no_grad():
            return build(function)(*args)

    return call


@_kernel
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and the factor by which each row is scaled."""
    scale = (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


@_kernel
def rms_norm_backward(
    grad: Tensor, residual: Tensor | None, x: Tensor, weight: Tensor, scale: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """The input's gradient, added to the one that comes along the residual, and the weight's.

    Given the scale, neither sum waits for the other, so the compiler takes both in one pass.
    """
    unit = x * scale
    weighted = grad.float() * weight
    grad_x = (weighted - unit * (weighted * unit).mean(1, keepdim=True)) * scale
    grad_x = grad_x if residual is None else grad_x + residual
    return grad_x.to(x.dtype), (grad * unit).sum(0) if trained else None


@_kernel
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (torch.nn.functional.silu(gate.float()) * up).to(up.dtype)


def _silu_and_slope(gate: Tensor) -> tuple[Tensor, Tensor]:
    opening = gate.float().sigmoid()
    activated = gate * opening
    return activated, opening + activated * (1 - opening)


@_kernel
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """The two gradients side by side."""
    activated, slope = _silu_and_slope(gate)
    return torch.cat([(slope * grad * up).to(up.dtype), (activated * grad).to(up.dtype)], 1)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x)
    return torch.nn.functional.gelu(x, approximate=_GELU_FORMS[activation])


@_kernel
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """For a model of `transformers`, whose two projections stay apart."""
    return (activate(gate.float(), activation) * up).to(up.dtype)


@_kernel
def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grad_activated = grad.float() * up
    if activation == "silu":
        activated, slope = _silu_and_slope(gate)
        grad_gate = grad_activated * slope
    else:
        activated = activate(gate.float(), activation)
        form = _GELU_FORMS[activation]
        grad_gate = torch.ops.aten.gelu_backward(grad_activated, gate.float(), approximate=form)
    return grad_gate.to(gate.dtype), (activated * grad).to(up.dtype)


@_kernel
def rotate(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, direction: int
) -> Tensor:
    """The turned queries and keys, and the values, side by side."""
    cos = cos[positions[:, 0]].float()
    sin = sin[positions[:, 0]].float() * direction

    def turned(x: Tensor) -> Tensor:
        halves = x.unflatten(1, (-1, 2, sin.shape[2]))
        signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
        result = halves * cos.unflatten(2, (2, -1)) + halves.flip(2) * sin[:, None] * signs
        return result.flatten(1).to(x.dtype)

    return torch.cat([turned(q), turned(k), v], 1)


@_kernel
def softmax_totals(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logsumexp, the largest logit but the label's, and that one or 0 if it is not here."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    other = logits.float().masked_fill(is_label, -torch.inf).amax(1, True)
    rows = labels.clamp(0, logits.shape[1] - 1)
    largest = logits.float().amax(1, True)  # in this form the compiler reads the logits once
    logsumexp = largest + (logits.float() - largest).exp().sum(1, True).log()
    return logsumexp, other, logits.gather(1, rows).float() * (rows == labels)


@_kernel
def softmax_gradient(
    logits: Tensor, labels: Tensor, logsumexp: Tensor, factor: Tensor | None
) -> Tensor:
    """The softmax times `factor`, less 1 at the label, given the logsumexp of all logits."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    probs = (logits - logsumexp).exp()
    return ((probs if factor is None else probs * factor) - is_label.float()).to(logits.dtype)
