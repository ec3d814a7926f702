"""A peer's step time and memory under any cuts, from its measured layers and its own orders."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, pairwise, product
from statistics import fmean, median
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.peers.job import Job, Setup
from benchmarks.peers.kit import Kit
from benchmarks.peers.meters import clock, say
from trainer.engine.memory import distinct_bytes
from trainer.nn.batch import Batch
from trainer.nn.gradients import attach_accumulator
from trainer.planning.costs.workload import Workload
from trainer.schedule.actions import ChunkCost, Schedule
from trainer.schedule.graph import Graph

_TURNS = 7
_KERNEL_TURNS, _KERNEL_BATCHES = 4, 3
_HOPELESS = 5  # times as long as the fastest kernel
_OVERHEAD_S = 3e-4  # per action and per transfer, so that more chunks are not free
_STASHED = {"F": 1, "I": 0, "W": -1, "B": -1}

Bounds = tuple[int, ...]


class Measured(NamedTuple):
    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    input_bytes: int
    stash_bytes: int


def _random_hidden(kit: Kit, batch: Batch) -> Tensor:
    like = {"dtype": kit.context.dtype, "device": kit.context.device}
    return torch.randn(kit.hidden_shape(batch), **like, requires_grad=True)


def measure_units(job: Job, our_layers: bool) -> list[Measured]:
    """All ranks measure at once, as they will compute at once. Rank 0's figures count."""
    kit, units, device = Kit(job, our_layers), job.model.units, job.world.device
    modules = {key: kit.unit(n) for key, n in {u.cost_key: n for n, u in enumerate(units)}.items()}
    params = list(kit.context.parameters.values())
    for param in params if our_layers else ():
        attach_accumulator(param, torch.zeros_like(param, dtype=torch.float32))
    batch = kit.batch
    hidden = _random_hidden(kit, batch)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    stash_bytes = {}
    for key, module in modules.items():
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: hidden):
            kit.run(module, batch.tokens if module.block.kind == "embedding" else hidden, batch)
        stash_bytes[key] = distinct_bytes(saved + params) - distinct_bytes(params)
    for _, (key, module), kind in product(range(_TURNS), modules.items(), "BI"):
        x = batch.tokens if module.block.kind == "embedding" else hidden
        began = clock(device)
        y = kit.run(module, x, batch)
        grad, middle = torch.ones_like(y), clock(device)
        if kind == "B" and y.requires_grad:
            y.backward(grad)
        elif x.requires_grad:
            with kit.context.step.deferring():
                torch.autograd.grad(y, x, grad)
        samples[key, kind].append(clock(device) - middle)
        samples[key, "F"].append(middle - began)
    table = {}
    for key in modules:
        f, i, b = (median(samples[key, kind]) for kind in "FIB")
        table[key] = Measured(f, min(i, b), max(0, b - i), hidden.nbytes, stash_bytes[key])
    return job.world.broadcast([table[unit.cost_key] for unit in units])


def fastest_kernels(job: Job) -> dict[str, str]:
    """Time the choices that plain PyTorch offers for packed documents and for experts."""
    kit, chosen = Kit(job, our_layers=False), {}
    device = job.world.device
    kit.read(1)
    inputs = [(_random_hidden(kit, batch), batch) for batch in kit.batches[:_KERNEL_BATCHES]]
    for n in {unit.cost_key: n for n, unit in enumerate(job.model.units)}.values():
        unit, seconds = kit.unit(n), defaultdict(list)
        if unit.block.kind == "attention" and not job.config.data.document_mask:
            continue
        for _, kernel in product(range(_KERNEL_TURNS), unit.KERNELS):
            if kernel in seconds and min(seconds[kernel]) > _HOPELESS * min(
                chain(*seconds.values())
            ):
                continue
            unit.kernel, began = kernel, clock(device)
            try:
                for hidden, batch in inputs:
                    kit.run(unit, hidden, batch).backward(hidden.detach())
                seconds[kernel].append(clock(device) - began)
            except (NotImplementedError, RuntimeError):  # not on this device, or in this precision
                seconds[kernel].append(math.inf)
        if seconds:
            chosen[type(unit).__name__] = min(seconds, key=lambda kernel: min(seconds[kernel]))
            times = ", ".join(f"{k} {min(each) * 1e3:.0f} ms" for k, each in seconds.items())
            say(job.world, f"  the peers' {type(unit).__name__.lower()}: {times}")
    return job.world.broadcast(chosen)


class Estimate(NamedTuple):
    excess_bytes: float  # over the budget, with all recomputed that can be
    step_s: float
    setup: Setup
    peak_bytes: tuple[float, ...]


class Estimator:
    def __init__(
        self, job: Job, units: Sequence[Measured], schedule: Schedule, our_layers: bool
    ) -> None:
        self.job, self.units, self.schedule, self.graph = job, units, schedule, Graph(schedule)
        self.splits = any(action.kind == "W" for order in schedule.actions for action in order)
        self._late_first_chunk = self.splits and not our_layers  # the generic split leaves it to W
        self._transfer_s: float | Sequence[float] = _OVERHEAD_S
        if job.plan.layout.slow_links:
            work = Workload.of_plan(job.config, job.model, job.plan)
            self._transfer_s = work.transfer_s(schedule.placement)
        self._sizes = [sum(param.numel for param in unit.params) for unit in job.model.units]
        self._stashes: dict[int, int] = {}  # per chunk, when its stage holds most
        for order in schedule.actions:
            live: Counter[int] = Counter()
            moments = []
            for action in order:
                live[action.chunk] += _STASHED[action.kind]
                moments.append(dict(live))
            self._stashes |= dict.fromkeys(live, 0) | max(moments, key=lambda m: sum(m.values()))
        self.stashed_share = fmean(self._stashes.values()) / schedule.microbatches

    def estimate(self, bounds: Bounds, unexplained: Sequence[float] = ()) -> Estimate:
        """With the least recomputation that fits, given each stage's `unexplained` bytes."""
        recomputed: set[int] = set()
        peaks, budget = [], (self.job.config.memory.budget_gib or math.inf) * 2**30
        for stage in range(self.schedule.stages if budget < math.inf else 0):
            more = unexplained[stage] if unexplained else 0
            peaks.append(self._fit(bounds, stage, budget - more, recomputed))
        costs = []
        for start, stop in pairwise(bounds):
            f, i, w, *_ = map(sum, zip(*self.units[start:stop], strict=True))
            i += sum(self.units[n].forward_s for n in recomputed if start <= n < stop)
            if self._late_first_chunk and not start:
                i, w = 0, i + w
            costs.append(ChunkCost(f + _OVERHEAD_S, i + _OVERHEAD_S, w))
        setup = Setup(self.schedule.name, bounds, tuple(sorted(recomputed)))
        excess = max(0, max(peaks, default=0) - budget)
        return Estimate(excess, self.graph.span_s(costs, self._transfer_s), setup, tuple(peaks))

    def _fit(self, bounds: Bounds, stage: int, budget: float, recomputed: set[int]) -> float:
        per_param = 16 if self.job.config.train.precision == "fp32" else 18
        peak, savings = 0, []
        for chunk, (start, stop) in enumerate(pairwise(bounds)):
            for n in range(start, stop) if self.schedule.placement[chunk] == stage else ():
                unit, stashes = self.units[n], self._stashes[chunk]
                peak += per_param * self._sizes[n] + stashes * unit.stash_bytes
                if 0 < n < len(self.units) - 1:
                    saved = stashes * (unit.stash_bytes - unit.input_bytes)
                    savings.append((-saved / unit.forward_s, n, saved))
        for _, n, saved in sorted(savings):
            if peak > budget:
                peak -= saved
                recomputed.add(n)
        return peak

    def explore(self) -> list[Estimate]:
        """All that a descent from even cuts looks at. It moves two cuts, or a run of them."""
        chunks, inner = len(self.schedule.placement), len(self.units) - 2
        best = (0, *(1 + n * inner // chunks for n in range(1, chunks)), len(self.units))
        seen: dict[Bounds, Estimate] = {}
        while self._possible(best):
            for bounds in _neighbours(best):
                if bounds not in seen and self._possible(bounds):
                    seen[bounds] = self.estimate(bounds)
            best, before = min(seen, key=lambda bounds: seen[bounds][:2]), best
            if best == before:
                break
        return list(seen.values())

    def _possible(self, bounds: Bounds) -> bool:
        return all(
            0 <= start < stop and any(self._sizes[start:stop]) for start, stop in pairwise(bounds)
        )


def _neighbours(bounds: Bounds) -> Iterator[Bounds]:
    yield bounds
    cuts, steps = range(1, len(bounds) - 1), (-2, -1, 1, 2)
    moves = [dict.fromkeys(range(a, b + 1), by) for a, b, by in product(cuts, cuts, steps)]
    for pair, amounts in product(combinations(cuts, 2), product(steps, steps)):
        moves.append(dict(zip(pair, amounts, strict=True)))
    for move in moves:
        yield tuple(bound + move.get(n, 0) for n, bound in enumerate(bounds))
