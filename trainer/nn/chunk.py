"""Forward and backward over a run of units, with activation checkpointing."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trainer.nn.batch import Batch
from trainer.nn.unit import Workshop


class _Stashed(NamedTuple):
    units: list[nn.Module]
    recomputed: bool
    x: Tensor
    edge: GradientEdge | None  # the way into the output's graph, without the output's memory


Stash = list[_Stashed]


class Chunk:
    def __init__(self, shop: Workshop, modules: Mapping[int, nn.Module], units: range) -> None:
        self._watch = shop.tp.watch
        self._parts: list[tuple[list[nn.Module], bool]] = []
        for segment in shop.model.segments(units, shop.recompute):
            inner = 0 < segment.start < len(shop.model.units) - 1
            recomputed = inner and shop.recompute[segment.start] == "full"
            if recomputed or not self._parts or self._parts[-1][1]:
                self._parts.append(([], recomputed))
            self._parts[-1][0].extend(modules[index] for index in segment)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Stash]:
        stash = []
        for units, recomputed in self._parts:
            x = x.detach().requires_grad_(x.is_floating_point())
            with torch.set_grad_enabled(torch.is_grad_enabled() and not recomputed):
                y = _run(units, x, batch)
            stash.append(_Stashed(units, recomputed, x, _edge(y)))
            x = y
        return x.detach(), stash

    def backward(self, stash: Stash, grad: Tensor | None, batch: Batch) -> Tensor | None:
        """The gradient of the chunk's input. Frees the stash as it goes."""
        while stash:
            units, recomputed, x, edge = stash.pop()
            if recomputed:
                with self._watch.aside("recompute"):
                    edge = _edge(_run(units, x, batch))
            if edge is not None:
                torch.autograd.backward([edge], [grad])
            grad = torch.zeros_like(x) if x.grad is None and x.requires_grad else x.grad
            x.grad = None  # a pending W may keep x
        return grad


def _run(units: list[nn.Module], x: Tensor, batch: Batch) -> Tensor:
    for unit in units:
        x = unit(x, batch)
    return x


def _edge(y: Tensor) -> GradientEdge | None:
    return get_gradient_edge(y) if y.requires_grad else None
