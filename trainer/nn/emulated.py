"""Units that hold tiny real weights, and wait as long as a real layer would compute."""

import time
from typing import Any

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.models.emulated import HIDDEN
from trainer.nn.batch import Batch
from trainer.nn.gradients import accumulator
from trainer.nn.unit import Unit, Workshop

_MOST_LATE_S = 0.002


def embed(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    return (tokens.reshape(-1, 1) % 256 / 256).to(dtype).repeat(1, HIDDEN)


def squared_error(x: Tensor, labels: Tensor) -> Tensor:
    labels = labels.flatten()
    return ((x.float().mean(1) - labels % 256 / 256).square() * (labels != IGNORED)).sum()


class _Pace:
    """Sleeps end late, so each makes up for the one before."""

    def __init__(self, shop: Workshop) -> None:
        model = shop.config.model
        self._factor = (model.slow_factor or 1.0) if shop.rank in (model.slow_ranks or ()) else 1.0
        self._late_s = 0.0

    def wait(self, began: float, seconds: float) -> None:
        due = began + seconds * self._factor - self._late_s
        time.sleep(max(0.0, due - time.perf_counter()))
        self._late_s = min(time.perf_counter() - due, _MOST_LATE_S)


class Embedding(Unit):
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return embed(tokens, self.shop.dtype)


class Head(Unit):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return squared_error(x, batch.labels)


class Layer(Unit):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return _Scale.apply(x, self.own["weight"], self.shop, self.spec.emulated_s)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, shop: Workshop, times: tuple[float, ...]
    ) -> Tensor:
        began = time.perf_counter()
        ctx.save_for_backward(x)
        ctx.call = weight, shop, times
        y = torch.addcmul(x, x, weight)
        shop.shared(_Pace).wait(began, times[0])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        began = time.perf_counter()
        weight, shop, times = ctx.call
        x = ctx.saved_tensors[0].detach()
        grad_x = torch.addcmul(grad, grad, weight)
        shop.shared(_Pace).wait(began, times[1])

        def weight_gradient() -> None:
            began = time.perf_counter()
            accumulator(weight).add_((grad.float() * x).sum(0))
            shop.shared(_Pace).wait(began, times[2])

        shop.work.submit(weight_gradient)
        return grad_x, None, None, None
