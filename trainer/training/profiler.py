"""Measures one unit of each kind, without building the model."""

import gc
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from trainer.backends.build import rank_context
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.sequences import Sequences
from trainer.data.tree.microbatch import TokenTree
from trainer.engine.devices import is_out_of_memory
from trainer.errors import RunError
from trainer.losses.loss import Loss, Targets
from trainer.models.units import ModelSpec, Recompute
from trainer.nn.batch import Batch, microbatches, tree_batch
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import attach_accumulator, lay_end_to_end
from trainer.nn.unit import RankContext, Unit, unit_class
from trainer.optimizers import ParamGroup, Update, optimizer_of
from trainer.parallel.stopwatch import COLLECTIVES, Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.planning.costs.table import Profile, UnitCost
from trainer.schedule.actions import Action

_CACHE_BYTES = 2**25
_FEWEST_ROUNDS = 2
_MOST_ROUNDS = 24
_ENOUGH_S = 1.0

# For each size: the positions of a typical row, or a typical microbatch of examples or of a slice.
Contents = dict[float, np.ndarray | TokenTree]


class _StandIn(Loss):
    """Makes the head do the work of the run's loss, with no columns and no user's code."""

    def __init__(self, loss: Loss) -> None:
        super().__init__(loss.config)
        self.weight_depends_on = loss.weight_depends_on

    def sum(self, logprobs: torch.Tensor, targets: Targets) -> torch.Tensor:
        return -logprobs.sum()


def measure_those_that_fit(
    config: Config, model: ModelSpec, sizes: list[float], contents: Contents, device: torch.device
) -> dict[float, Profile]:
    """The sizes are measured together, since they will be compared. The largest give way."""
    for count in range(len(sizes), 0, -1):
        try:
            return measure(config, model, sizes[:count], contents, device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        finally:
            gc.collect()  # units and their shared state refer to each other
            torch.cuda.empty_cache()
    raise RunError(
        f"The device ran out of memory while one unit of each kind was profiled, with microbatches "
        f"of {sizes[0]:.3g}. Use partition=analytic, which plans from the hardware's rates and "
        "profiles nothing. If another program holds some of the memory, end it first."
    )


def measure(
    config: Config,
    model: ModelSpec,
    sizes: Sequence[float],
    contents: Contents,
    device: torch.device,
) -> dict[float, Profile]:
    """Kinds and microbatch sizes take turns, so that a machine's drift falls on all alike."""
    mesh = Mesh.of(config.mesh)
    chosen = sorted(
        {unit.cost_key: n for n, unit in reversed(list(enumerate(model.units)))}.values()
    )
    # One thread's own clock does not count the time that other programs take from it.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    watch = Stopwatch(device, clock)
    tp = TensorParallel(watch, mesh.tp, mesh.tp - 1, mesh.sequence_parallel)
    compiled = bool(config.model.compile) and model.backend.supports_compile
    context = rank_context(config, model, chosen, tp, device, mesh=mesh, compiled=compiled)
    context.step.router_scale = model.router_loss or 0.0
    if not context.step.loss.takes_rows:
        context.step.loss = _StandIn(context.step.loss)
    variants = []
    modes: list[Recompute] = ["none", "selective"] if model.backend.supports_selective else ["none"]
    for mode in modes:
        specs = {n: model.units[n] for n in chosen}
        recompute = [mode] * len(model.units)
        modules = {n: unit_class(u)(u, context, mode == "selective") for n, u in specs.items()}
        variants.append(
            [Chunk(model, recompute, modules, range(n, n + 1), context.step) for n in chosen]
        )
    for spec in (model.units[n] for n in chosen):
        own = [context.parameters[param.name] for param in spec.params if param.trainable]
        if compiled and spec.kind in ("attention", "mlp") and own:
            lay_end_to_end(own)  # as the store does, which lets projections be joined
    for param in context.parameters.values():
        if param.requires_grad and "accumulator" not in vars(param):
            attach_accumulator(param, torch.zeros_like(param, dtype=torch.float32))
    batches = {size: _batch(model, size, contents, device).part(mesh.cp, 0) for size in sizes}
    for batch in batches.values():
        _run_trunks(model, modules, context, batch, mesh.cp)

    state_bytes = 16 * sum(param.numel for param in model.params.values()) // (mesh.pp * mesh.tp)
    ballast = torch.zeros(0 if device.type == "cuda" else min(state_bytes, _CACHE_BYTES) // 4)
    for batch in batches.values():
        _round(context, variants[0], batch, ballast)
    samples: dict[tuple[float, int, str], list[float]] = defaultdict(list)
    began = clock()
    for turn in range(_MOST_ROUNDS):
        selective = turn % len(variants)
        for size, batch in batches.items():
            for (unit, use), seconds in _round(
                context, variants[selective], batch, ballast
            ).items():
                label = "selective I" if selective and use == "I" else use
                samples[size, unit, label].append(seconds)
        if turn + 1 >= _FEWEST_ROUNDS and clock() - began > _ENOUGH_S * len(sizes):
            break

    def cost(size: float, unit: int, kind: str) -> UnitCost:
        f, i, w, slower_i, rebuilt = (
            median(samples[size, unit, use] or [0.0])
            for use in ("F", "I", "W", "selective I", "recompute")
        )
        unfused = config.model.attention == "unfused" and kind == "attention"
        return UnitCost(f, i, w, max(0, slower_i - i) if unfused else rebuilt)

    units = [model.units[index] for index in chosen]
    optimizer_s = _optimizer_s_per_param(config, watch, device)
    return {
        size: Profile({u.cost_key: cost(size, n, u.kind) for n, u in enumerate(units)}, optimizer_s)
        for size in sizes
    }


def _batch(model: ModelSpec, size: float, contents: Contents, device: torch.device) -> Batch:
    """The tokens are random, so that a mixture's routing is even."""
    rng = np.random.default_rng(0)
    vocab = model.vocab or 2
    own = contents[size]
    if isinstance(own, TokenTree):
        tokens = rng.integers(vocab, size=len(own))
        tree = replace(own, tokens=tokens, next_tokens=tokens)
        return tree_batch(tree, device, dropout_seed=(0, 0))
    rows = round(size)
    tokens = rng.integers(vocab, size=(rows, len(own)))
    sequences = Sequences(tokens, tokens, np.tile(own, (rows, 1)))
    return microbatches(sequences, rows, device, dropout_seed=(0, 0))[0]


@torch.no_grad()
def _run_trunks(
    model: ModelSpec, modules: dict[int, Unit], context: RankContext, batch: Batch, cp: int
) -> None:
    """Have the microbatch's trunks lend what it borrows. That then stays for all rounds."""
    if batch.tree is None:
        return
    needed = [each.tree for each in batch.tree.ancestors]
    for trunk in needed:
        needed += [each.tree for each in trunk.ancestors if each.tree not in needed]
    modes: list[Recompute] = ["none"] * len(model.units)
    chunks = [Chunk(model, modes, modules, range(n, n + 1), context.step) for n in modules]
    for trunk in sorted(needed, key=lambda trunk: trunk.number):
        own = tree_batch(trunk, context.device, batch.dropout_seed).part(cp, 0)
        x = own.tokens
        for chunk in chunks[:-1]:
            x = chunk.forward(x, own)[0]


def _round(
    context: RankContext, chunks: list[Chunk], batch: Batch, ballast: torch.Tensor
) -> dict[tuple[int, str], float]:
    """In a real step, other layers have pushed a unit's weights and stash out of the CPU's caches
    by the time of each pass. Here `ballast` does."""

    def cool() -> None:
        watch.switch("other")
        ballast.add_(1)

    watch = context.tp.watch
    x = batch.tokens
    stashes = []
    jobs = []
    cool()
    for unit, chunk in enumerate(chunks):
        watch.switch("forward", Action("F", unit, 0))
        x, stash = chunk.forward(x, batch)
        stashes.append(stash)
    grad = None
    cool()
    for unit, chunk in reversed(list(enumerate(chunks))):
        watch.switch("backward", Action("I", unit, 0))
        with context.step.deferring() as deferred:
            grad = chunk.backward(stashes[unit], grad, batch)
        jobs.append((unit, deferred))
    cool()
    with torch.no_grad():
        for unit, deferred in jobs:
            watch.switch("backward", Action("W", unit, 0))
            while deferred:
                deferred.pop()()
    seconds: dict[tuple[int, str], float] = defaultdict(float)
    for use, action, start_s, end_s in watch.laps():
        if action is not None and use not in COLLECTIVES:  # planning prices those by the links
            seconds[action.chunk, use if use == "recompute" else action.kind] += end_s - start_s
    return seconds


def _optimizer_s_per_param(config: Config, watch: Stopwatch, device: torch.device) -> float:
    """Clearing, the norm and the update, on enough values to overflow the caches."""
    weights = torch.ones(2**26 if device.type == "cuda" else 2**22, device=device)
    grad = torch.ones_like(weights)
    optimizer = optimizer_of(config.optim)
    group = ParamGroup(weights, grad, optimizer.initial_moments(weights), decays=False)
    for earlier in range(4):
        watch.switch("optimizer")
        torch.dot(grad.fill_(1), grad)
        optimizer.step([group], Update(config.optim.lr, None, earlier))
    return median(lap.end_s - lap.start_s for lap in watch.laps()[-3:]) / len(weights)
