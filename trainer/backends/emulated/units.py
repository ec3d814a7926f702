"""Units that hold tiny real weights, and wait as long as a real layer would compute."""

import time
from typing import Any

import torch
from torch import Tensor

from trainer.data.sequences import IGNORED
from trainer.models.emulated import EmulatedBlock
from trainer.nn.batch import Batch
from trainer.nn.gradients import accumulator
from trainer.nn.unit import Unit

_MOST_LATE_S = 0.002


class _Pace:
    """Sleeps end late, so each makes up for the one before."""

    _late_s = 0.0

    def wait(self, began: float, seconds: float) -> None:
        due = began + seconds - self._late_s
        time.sleep(max(0.0, due - time.perf_counter()))
        self._late_s = min(time.perf_counter() - due, _MOST_LATE_S)


class EmulatedUnit(Unit):
    block: EmulatedBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.block.kind == "layer":
            return _Scale.apply(x, self.own["weight"], self, self._slowness(batch))
        if self.block.kind == "embedding":
            return (
                (x.reshape(-1, 1) % 256 / 256).to(self.context.dtype).repeat(1, self.block.hidden)
            )
        labels = batch.labels.flatten()
        return ((x.float().mean(1) - labels % 256 / 256).square() * (labels != IGNORED)).sum()

    def _slowness(self, batch: Batch) -> float:
        block = self.block
        step = batch.dropout_seed[1] if batch.dropout_seed else 0
        first, last = block.slow_steps or (step, step)
        slow = self.context.rank in block.slow_ranks and first <= step <= last
        return block.slow_factor if slow else 1.0

    def wait(self, began: float, phase: str, factor: float) -> None:
        self.context.shared(_Pace).wait(began, self.block.seconds["FIW".index(phase)] * factor)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, unit: EmulatedUnit, factor: float) -> Tensor:
        began = time.perf_counter()
        ctx.save_for_backward(x)
        ctx.call = weight, unit, factor
        y = torch.addcmul(x, x, weight)
        unit.wait(began, "F", factor)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        began = time.perf_counter()
        weight, unit, factor = ctx.call
        x = ctx.saved_tensors[0].detach()
        grad_x = torch.addcmul(grad, grad, weight)
        unit.wait(began, "I", factor)

        def weight_gradient() -> None:
            began = time.perf_counter()
            accumulator(weight).add_((grad.float() * x).sum(0))
            unit.wait(began, "W", factor)

        unit.context.step.defer(weight_gradient)
        return grad_x, None, None, None
