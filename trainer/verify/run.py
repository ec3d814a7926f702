"""Runs a few steps on the mesh and in one plain process, and compares them."""

import gc
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from torch import Tensor

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.config.schema import Config
from trainer.data.sequences import Dataset
from trainer.engine.startup import tune_process
from trainer.models.backends import configured_backend
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.training.describe import describe
from trainer.training.reference.job import data_with_reference
from trainer.training.session import Session, shared_plan
from trainer.verify.biases import mesh_biases
from trainer.verify.comparison import Check, Step, checks
from trainer.verify.gathering import whole_gradients, whole_weights
from trainer.verify.inputs import named_choices, plain_step
from trainer.verify.losses import PLAIN_LOSSES
from trainer.verify.plain_process import PlainProcess
from trainer.verify.update import muon_checks

STEPS = 3


def verify(
    config: Config, world: World, as_json: bool, agree: Callable[[dict[str, str]], None]
) -> int:
    model = describe(config)
    agree(backend_of(model).versions())
    with console.json_only(as_json):
        layout = shared_plan(config, model, world).layout
        found = compare(config, model, layout, world)
    matches = world.broadcast(all(check.matches for check in found))
    if world.rank == 0:
        console.say(
            _as_json(found, matches) if as_json else _as_text(found, matches, config, layout)
        )
    return 0 if matches else 1


def compare(config: Config, model: ModelSpec, layout: Layout, world: World) -> list[Check]:
    """The checks, on rank 0. Both sides use clipped SGD, since Adam hides a wrong scale."""
    waiting = "waiting for rank 0's plain process" if world.rank else "running one plain process"
    sequences = STEPS * layout.global_batch_size
    data = data_with_reference(config, model, world, sequences, layout.compiled)
    world.doing(waiting)
    process = cache(partial(PlainProcess, config, model, layout, world, data))  # on rank 0 only
    with _on_all_cores():
        stored = on_first(world, lambda: process().check_reference(STEPS))
        optim = on_first(world, lambda: process().prepare())
    ours = _mesh_steps(replace(config, optim=optim), model, layout, world, data)
    gc.collect()  # the plain process needs the engine's memory
    updates = []
    if config.optim.kind == "muon":
        updates = muon_checks(config, model, layout, world, partial(whole_weights, model, world))
        gc.collect()
    world.doing(waiting)
    with _on_all_cores():
        return [] if world.rank else stored + checks(process().repeat(ours, optim)) + updates


@contextmanager
def _on_all_cores() -> Iterator[None]:
    """The host's other ranks only wait for the plain process."""
    threads = torch.get_num_threads()
    tune_process(local_ranks=1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _mesh_steps(
    config: Config, model: ModelSpec, layout: Layout, world: World, data: Dataset
) -> list[Step]:
    session = Session(config, model, layout, world, data=data)
    steps = []
    context = session.engine.context
    loss = PLAIN_LOSSES[config.loss.kind]
    moving = list(routing_biases(model)) if bias_rate(config, model) else []
    for number in range(1, STEPS + 1):
        chosen: list[tuple[str, Batch, Tensor]] = []
        context.step.choices = chosen
        trained = session.step(number, config.optim.lr)
        parts = session.engine.store.fragments()
        gradients = whole_gradients(model, world, parts)
        weights = whole_weights(model, world, parts)
        stride = plain_step(session.data, layout, loss, number - 1, 0, torch.device("cpu")).stride
        routed = [
            (name, *named_choices(context, batch, made, stride)) for name, batch, made in chosen
        ]
        choices: dict[str, Tensor] = {}
        for name, tokens, indices in (part for each in world.gather(routed) for part in each):
            if name not in choices:
                choices[name] = indices.new_zeros(
                    layout.global_batch_size * stride, indices.shape[1]
                )
            choices[name][tokens] = indices
        biases = mesh_biases(moving, session.engine.store.weights, world)
        if world.rank == 0:
            step = Step(trained.loss, trained.grad_norm, gradients, weights)
            step.biases = biases
            step.z_loss = trained.metrics.get("z_loss")
            steps.append(replace(step, router_loss=trained.router_loss, choices=choices))
    return steps


def _as_json(checks: list[Check], matches: bool) -> str:
    rows = [
        {
            key: None if isinstance(v, float) and not math.isfinite(v) else v
            for key, v in asdict(check).items()
        }
        | {"matches": check.matches}
        for check in checks
    ]
    return json.dumps({"matches": matches, "checks": rows}, indent=2)


def _as_text(checks: list[Check], matches: bool, config: Config, layout: Layout) -> str:
    lines = [
        f"{'step':<6}{'quantity':<12}{'difference':>11}{'tolerance':>11}  nearest to its tolerance"
    ]
    for c in checks:
        note = f"{c.parameter or ''}{'' if c.matches else '  DIFFERS'}"
        lines.append(
            f"{c.step:<6}{c.quantity:<12}{c.difference:>11.1e}{c.tolerance:>11.1e}  {note}".rstrip()
        )
    mesh = layout.mesh
    emulated = "" if configured_backend(config.model).computes else " (emulated)"
    lines.append(
        f"{mesh}, {layout.schedule.name}, {config.train.precision}"
        f"{emulated}: {'matches' if matches else 'DIFFERS from'} one plain process over {STEPS} "
        f"clipped SGD steps{', and two of Muon' * (config.optim.kind == 'muon')}."
    )
    return "\n".join(lines)
