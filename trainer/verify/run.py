"""Runs a few steps on the mesh and in one plain process, and compares them."""

import gc
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from torch import Tensor

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.config.schema import Config, OptimConfig
from trainer.data.sequences import Dataset
from trainer.models.backends import configured_backend
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, microbatches
from trainer.nn.state import Fragment
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.training.describe import describe
from trainer.training.reference.job import data_with_reference
from trainer.training.reference.scorer import scorer_of
from trainer.training.session import Session, shared_plan
from trainer.verify import oracle as plain
from trainer.verify.biases import mesh_biases, moved_bias
from trainer.verify.comparison import Check, Step, Versions, checks, norm
from trainer.verify.custom_loss import check_loss_is_sum
from trainer.verify.inputs import PlainStep, named_choices, plain_step
from trainer.verify.losses import PLAIN_LOSSES, PlainDocument
from trainer.verify.models import first_masters, in_precision, plain_model
from trainer.verify.reference import reference_checks, with_teacher_labels
from trainer.verify.update import muon_checks

STEPS = 3
_STEP_LENGTH = 0.05  # the norm of a clipped update: far above the tolerance, and short of chaos
# Of the weights. In bf16 more would add to the error, and fewer leave the first layer's as it was.
_NUDGED_SHARES = {"fp32": 1.0, "bf16": 1 / 16}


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
    process = cache(partial(_PlainProcess, config, model, layout, world, data))  # on rank 0 only
    stored = on_first(world, lambda: process().check_reference())
    optim = on_first(world, lambda: process().prepare())
    ours = _mesh_steps(replace(config, optim=optim), model, layout, world, data)
    gc.collect()  # the plain process needs the engine's memory
    updates = []
    if config.optim.kind == "muon":
        updates = muon_checks(config, model, layout, world, partial(_whole_weights, model, world))
        gc.collect()
    world.doing(waiting)
    return [] if world.rank else stored + checks(process().repeat(ours, optim)) + updates


def _whole_weights(model: ModelSpec, world: World, fragments: list[Fragment]) -> dict[str, Tensor]:
    """The trained weights on rank 0, and nothing on the others."""
    parts = [part for each in world.gather(list(map(_on_host, fragments))) for part in each]
    return {} if world.rank else _assemble(parts, model)[1]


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
        own = [_on_host(part) for part in session.engine.store.fragments()]
        parts = [part for each in world.gather(own) for part in each]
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
            step = Step(trained.loss, trained.grad_norm, *_assemble(parts, model))
            step.biases = biases
            step.z_loss = trained.metrics.get("z_loss")
            steps.append(replace(step, router_loss=trained.router_loss, choices=choices))
    return steps


def _sgd(lr: float, clip: float) -> OptimConfig:
    return OptimConfig("sgd", lr, [0.0, 0.0], weight_decay=0.0, clip=clip)


class _PlainProcess:
    """In bf16 it has what every mixed-precision trainer has: fp32 masters and accumulators."""

    def __init__(
        self, config: Config, model: ModelSpec, layout: Layout, world: World, data: Dataset
    ) -> None:
        self._config = config
        self._model = model
        self._layout = layout
        self._device = world.device
        self._world = world
        self._data = data
        self._routing = plain.Routing()
        self._oracle = cache(partial(plain_model, config, model, routing=self._routing))
        self._loss = PLAIN_LOSSES[config.loss.kind]

    def _read(self, number: int) -> PlainStep:
        seed = self._config.train.seed
        return plain_step(self._data, self._layout, self._loss, number, seed, self._device)

    def _initial(self) -> dict[str, Tensor]:
        return first_masters(self._config, self._model, self._oracle("fp32")[1], self._device)

    def check_reference(self) -> list[Check]:
        if not (scorer := scorer_of(self._config, self._model)):
            return []
        steps = [self._read(number).inputs for number in range(STEPS)]
        return list(reference_checks(scorer, steps, self._world))

    def prepare(self) -> OptimConfig:
        """Check a model's own loss, and return an optimizer that clips the first step by half."""
        masters = self._initial()
        oracle = self._oracle("fp32")[0]
        if oracle.has_own_loss and isinstance(oracle.forward, plain.PlainModel):
            (batch,) = microbatches(self._data.read(0, 1), 1, self._device)
            check_loss_is_sum(oracle.forward.units(masters), batch)
        clip = self._step(0, masters, None, _sgd(1.0, math.inf), "fp32").grad_norm / 2
        self._oracle.cache_clear()  # the mesh needs the device that holds its token tables
        return _sgd(_STEP_LENGTH / clip, clip) if 0 < clip < math.inf else _sgd(1.0, 1.0)

    def repeat(self, mesh_steps: list[Step], optim: OptimConfig) -> Iterator[Versions]:
        """Take each step with the weights, experts and clipping that the mesh had in it.

        From weights of its own, it would carry one step's rounding into the next, where a sharp
        loss magnifies it.
        """
        masters = self._initial()
        precision = self._config.train.precision
        for number, ours in enumerate(mesh_steps):
            step = partial(self._step, number, masters, ours, optim)
            exact = step("fp32")
            rounded = None if precision == "fp32" else step(precision)
            yield Versions(ours, exact, rounded, partial(step, precision))
            for name, weight in ours.weights.items():
                masters[name] = weight.where(weight.isfinite(), exact.weights[name])
            for name, bias in ours.biases.items():
                masters[name] = bias.where(bias.isfinite(), exact.biases[name])

    def _step(
        self,
        number: int,
        masters: dict[str, Tensor],
        ours: Step | None,
        optim: OptimConfig,
        precision: str,
        nudge_seed: int | None = None,
    ) -> Step:
        model = self._model
        routing = self._routing
        routing.choices = ours.choices if ours else {}
        routing.rankings = {}
        oracle = self._oracle(precision)[0]
        weights = self._weights(masters, precision, nudge_seed)
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        totals = {name: torch.zeros_like(masters[name]) for name in trained}
        step = self._read(number)
        routing.stride = step.stride
        targets = [count for each in step.inputs for count in each.batch.supervised]
        routers = max(1, sum(map(bool, targets)) * model.sparse_layers)
        count = max(1, step.divisor)
        terms = [torch.zeros(0, dtype=torch.float64)]
        router_loss = 0.0
        z_weight = self._config.loss.z_weight
        z_loss = 0.0
        for group in step.groups:
            self._world.doing(f"running step {number + 1} of one plain process")
            documents = []
            uneven = torch.zeros(())
            z_sum = torch.zeros(())
            for batch, columns, token_columns in group:
                routing.begin(batch)
                logprobs, own_z_sum = oracle.scores(
                    weights, with_teacher_labels(batch, token_columns)
                )
                documents.append(PlainDocument(logprobs, columns, token_columns))
                uneven = uneven + routing.loss() / routers
                z_sum = z_sum + own_z_sum
            losses = self._loss.terms(self._config.loss, documents).flatten()
            objective = losses.sum() + count * (model.router_loss or 0) * uneven
            if z_weight:
                objective = objective + z_weight * z_sum
                z_loss += z_sum.item() / count
            grads = torch.autograd.grad(objective, [*trained.values()], materialize_grads=True)
            for name, grad in zip(trained, grads, strict=True):
                totals[name] += grad
            terms.append(losses.detach().double())
            router_loss += uneven.item()
        length = norm(*totals.values()) / count
        # The norm has a check of its own. Clipping by another would pass its error to every tensor.
        clipped = ours.grad_norm if ours and math.isfinite(ours.grad_norm) else length
        for total in totals.values():
            total /= count * max(1, clipped / optim.clip)
        updated = {name: masters[name] - optim.lr * total for name, total in totals.items()}
        shares = torch.cat(terms) / count
        rate = bias_rate(self._config, model)
        biases = {
            name: moved_bias(masters[name], rate, layer, routing.rankings)
            for name, layer in (routing_biases(model) if rate else {}).items()
        }
        return replace(
            Step(shares.sum().item(), length, totals, updated, max(1, sum(targets)), shares),
            router_loss=None if model.router_loss is None or not any(targets) else router_loss,
            z_loss=z_loss if z_weight else None,
            biases=biases,
            rankings=routing.rankings,
        )

    def _weights(
        self, masters: dict[str, Tensor], precision: str, nudge_seed: int | None
    ) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(nudge_seed or 0)
        weights = {}
        for name, weight in in_precision(masters, self._model, precision).items():
            if nudge_seed is not None and weight.is_floating_point():
                weight = _nudged(weight, _NUDGED_SHARES[precision], generator)
            weights[name] = weight.requires_grad_(self._model.params[name].trainable)
        return weights


def _nudged(weight: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Move a share of the values by their last bit, so that all that follows rounds anew."""
    draws = torch.rand(weight.shape, generator=generator)
    towards = torch.where(draws < share / 2, 2 * weight, 0)
    return torch.where(draws < share, weight.nextafter(towards), weight)


def _on_host(part: Fragment) -> Fragment:
    """Copies, because a pickled view would carry its whole buffer."""
    weight, gradient = (t.to("cpu", copy=True) for t in (part.values["weight"], part.gradient))
    return replace(part, values={"weight": weight}, gradient=gradient)


def _assemble(
    parts: list[Fragment], model: ModelSpec
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A value that no rank holds is NaN, and so is one whose copies differ in any bit."""
    trained = [param for param in model.params.values() if param.trainable]
    wholes = [{p.name: torch.full(p.shape, math.nan) for p in trained} for _ in range(2)]
    for part in sorted(parts, key=lambda part: not part.primary):
        for whole, values in zip(wholes, (part.gradient, part.values["weight"]), strict=True):
            shard = whole[part.param.name][part.shard.index(part.param.shape)]
            flat = shard.flatten()
            run = flat[part.offset : part.offset + len(values)]
            run.copy_(values if part.primary else torch.where(run == values, run, math.nan))
            shard.copy_(flat.view_as(shard).clone())
    return wholes[0], wholes[1]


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
