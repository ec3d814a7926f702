"""Forward and backward over a run of units, with activation checkpointing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trainer.models.units import ModelSpec, Recompute
from trainer.nn.batch import Batch
from trainer.nn.step import StepContext


class _Roots(NamedTuple):
    """The ways into a graph. They hold none of the outputs' memory."""

    output: GradientEdge | None
    losses: list[GradientEdge]


class _Stashed(NamedTuple):
    units: list[nn.Module]
    x: Tensor
    roots: _Roots | None  # None where the units are recomputed


class Stash(NamedTuple):
    segments: list[_Stashed]
    metrics: list[tuple[str, Tensor]]  # those that the forward recorded


class Chunk:
    def __init__(
        self,
        model: ModelSpec,
        recompute: Sequence[Recompute],
        modules: Mapping[int, nn.Module],
        units: range,
        step: StepContext,
    ) -> None:
        self._step = step
        self._parts: list[tuple[list[nn.Module], bool]] = []
        for segment in model.segments(units, recompute):
            inner = 0 < segment.start < len(model.units) - 1
            recomputed = inner and recompute[segment.start] == "full"
            if recomputed or not self._parts or self._parts[-1][1]:
                self._parts.append(([], recomputed))
            self._parts[-1][0].extend(modules[index] for index in segment)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Stash]:
        stash = Stash([], [])
        for units, recomputed in self._parts:
            x = x.detach().requires_grad_(x.is_floating_point())
            with torch.set_grad_enabled(torch.is_grad_enabled() and not recomputed):
                y, roots, metrics = self._run(units, x, batch)
            stash.segments.append(_Stashed(units, x, None if recomputed else roots))
            stash.metrics.extend(metrics)
            x = y
        return x.detach(), stash

    def backward(self, stash: Stash, grad: Tensor | None, batch: Batch) -> Tensor | None:
        """Return the gradient of the chunk's input, and free the stash along the way."""
        while stash.segments:
            units, x, roots = stash.segments.pop()
            if roots is None:
                with self._step.watch.aside("recompute"):
                    roots = self._run(units, x, batch)[1]
            ones = [None] * len(roots.losses)
            if roots.output is not None:
                torch.autograd.backward([roots.output, *roots.losses], [grad, *ones])
            elif roots.losses:
                torch.autograd.backward(roots.losses)
            grad = torch.zeros_like(x) if x.grad is None and x.requires_grad else x.grad
            x.grad = None  # a pending W may keep x
        return grad

    def _run(
        self, units: list[nn.Module], x: Tensor, batch: Batch
    ) -> tuple[Tensor, _Roots, list[tuple[str, Tensor]]]:
        for unit in units:
            x = unit(x, batch)
        losses, metrics = self._step.collect()
        edges = [get_gradient_edge(loss) for loss in losses if loss.requires_grad]
        return x, _Roots(get_gradient_edge(x) if x.requires_grad else None, edges), metrics
