"""Forward and backward over a run of units, with activation checkpointing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trainer.models.units import ModelSpec, Recompute
from trainer.nn.attention.kernels import cudnn_if_whole
from trainer.nn.batch import Batch
from trainer.nn.lending import Loan
from trainer.nn.step import Collected, StepContext

Finished = Callable[[range], None]  # is told of units whose weight gradients have been added


class _Part(NamedTuple):
    """Units that share one autograd graph."""

    units: range
    recomputed: bool


class _Roots(NamedTuple):
    """The ways into a graph. They hold none of the outputs' memory."""

    output: GradientEdge | None
    losses: list[GradientEdge]


class _Stashed(NamedTuple):
    units: range
    x: Tensor
    roots: _Roots | None  # None where the units are recomputed
    kept: list[Any]  # what they then replay


class Stash(NamedTuple):
    segments: list[_Stashed]
    metrics: list[tuple[str, Tensor]]  # those that the forward recorded
    sums: list[tuple[str, Tensor]]
    loans: list[Loan]
    finished: Finished | None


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
        self._modules = modules
        self._awaiting_readers: list[Loan] = []  # of forwards that have no backward
        self._segments = [
            _Part(s, 0 < s.start < len(model.units) - 1 and recompute[s.start] == "full")
            for s in model.segments(units, recompute)
        ]
        self._parts = self._segments[:1]
        for part in self._segments[1:]:
            if not (part.recomputed or self._parts[-1].recomputed):
                part = _Part(range(self._parts.pop().units.start, part.units.stop), False)
            self._parts.append(part)

    def forward(
        self, x: Tensor, batch: Batch, finished: Finished | None = None
    ) -> tuple[Tensor, Stash]:
        """With `finished`, each segment gets a graph of its own, so that it can be reported."""
        stash = Stash([], [], [], [], finished)
        for units, recomputed in self._segments if finished else self._parts:
            x = x.detach().requires_grad_(x.is_floating_point())
            with torch.set_grad_enabled(torch.is_grad_enabled() and not recomputed):
                y, roots, found = self._run(units, x, batch)
            saved = (None, found.kept) if recomputed else (roots, [])
            stash.segments.append(_Stashed(units, x, *saved))
            stash.metrics.extend(found.metrics)
            stash.sums.extend(found.sums)
            stash.loans.extend(found.loans)
            x = y
        if batch.tree is not None and not torch.is_grad_enabled():
            self._close_read(stash.loans, batch.tree.number)
        return x.detach(), stash

    def _close_read(self, new: list[Loan], microbatch: int) -> None:
        """Without a backward, a loan ends with its last reader's forward."""
        loans = self._awaiting_readers + new
        self._step.close(loan for loan in loans if loan.last_reader <= microbatch)
        self._awaiting_readers = [loan for loan in loans if loan.last_reader > microbatch]

    def backward(self, stash: Stash, grad: Tensor | None, batch: Batch) -> Tensor | None:
        """Return the gradient of the chunk's input, and free the stash along the way."""
        self._step.close(stash.loans)
        while stash.segments:
            units, x, roots, kept = stash.segments.pop()
            if roots is None:
                self._step.replay(kept)
                with self._step.watch.aside("recompute"):
                    roots = self._run(units, x, batch)[1]
            ones = [None] * len(roots.losses)
            if roots.output is not None:
                torch.autograd.backward([roots.output, *roots.losses], [grad, *ones])
            elif roots.losses:
                torch.autograd.backward(roots.losses)
            grad = torch.zeros_like(x) if x.grad is None and x.requires_grad else x.grad
            x.grad = None  # a pending W may keep x
            if stash.finished:
                self._step.defer(partial(stash.finished, units))
        return grad

    def _run(self, units: range, x: Tensor, batch: Batch) -> tuple[Tensor, _Roots, Collected]:
        with cudnn_if_whole(batch):
            for index in units:
                x = self._modules[index](x, batch)
        found = self._step.collect()
        edges = [get_gradient_edge(loss) for loss in found.losses if loss.requires_grad]
        return x, _Roots(get_gradient_edge(x) if x.requires_grad else None, edges), found
