"""Runs a few steps on the mesh and in one plain process, and compares them."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainer import console
from trainer.config.schema import Config, OptimConfig
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED
from trainer.models.native import lora_scale
from trainer.models.units import ModelSpec
from trainer.nn.batch import microbatches
from trainer.nn.custom import Seeded, users_units
from trainer.nn.state import Fragment, WeightSource
from trainer.nn.unit import DTYPES
from trainer.nn.weights import random_weights
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.training import plain
from trainer.training.describe import describe
from trainer.training.session import Session, initial_weights, shared_plan

if TYPE_CHECKING:
    from trainer.library.plain import WholeModel

STEPS = 3
_FEW_VALUES = 32  # in fewer, two sound processes' rounding errors often differ twofold
_STEP_LENGTH = 0.05  # the norm of a clipped update: far above the tolerance, and short of chaos


@dataclass
class _Step:
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]  # after clipping
    weights: dict[str, Tensor]  # after the update
    tokens: int = 0  # those that are supervised
    terms: Tensor = field(default_factory=Tensor)  # of the loss, which they add up to


@dataclass(frozen=True)
class Check:
    """Of all the tensors of one quantity, the one that comes nearest to its tolerance."""

    step: int
    quantity: str
    parameter: str | None
    difference: float
    tolerance: float

    @property
    def matches(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def share(self) -> float:
        if not self.matches and not self.difference < math.inf * self.tolerance:
            return math.inf
        return self.difference / self.tolerance if self.difference else 0.0


def verify(config: Config, world: World, as_json: bool) -> int:
    model = describe(config)
    layout = shared_plan(config, model, world).layout
    checks = compare(config, model, layout, world)
    matches = world.broadcast(all(check.matches for check in checks))
    if world.rank == 0:
        console.say(
            _as_json(checks, matches) if as_json else _as_text(checks, matches, config, layout)
        )
    return 0 if matches else 1


def compare(config: Config, model: ModelSpec, layout: Layout, world: World) -> list[Check]:
    """The checks, on rank 0. Both sides use clipped SGD, since Adam hides a wrong scale."""
    world.doing("waiting for rank 0's plain process" if world.rank else "running one plain process")
    exact, rounded, optim = [], None, config.optim
    if world.rank == 0:
        process = _PlainProcess(config, model, layout, world)
        clip = process.run("fp32", _sgd(1.0, math.inf), 1)[0].grad_norm / 2
        optim = _sgd(_STEP_LENGTH / clip, clip) if 0 < clip < math.inf else _sgd(1.0, 1.0)
        exact = process.run("fp32", optim, STEPS)
        if config.train.precision != "fp32":
            rounded = process.run(config.train.precision, optim, STEPS)
    config = replace(config, optim=world.broadcast(optim))
    session, checks = Session(config, model, layout, world), []
    for n in range(STEPS):
        trained = session.step(n + 1, config.optim.lr)
        own = [_on_host(part) for part in session.engine.store.fragments()]
        parts = [part for each in world.gather(own) for part in each]
        if world.rank == 0:
            ours = _Step(trained.loss, trained.grad_norm, *_assemble(parts, exact[n]))
            checks += _checks(n, ours, exact, rounded)
    return checks


def _sgd(lr: float, clip: float) -> OptimConfig:
    return OptimConfig("sgd", lr, [0.0, 0.0], weight_decay=0.0, clip=clip)


def plain_model(
    config: Config, model: ModelSpec, precision: str = "fp32"
) -> tuple["plain.PlainModel | WholeModel", WeightSource]:
    """The oracle for this model, and its fresh weights."""
    fresh = random_weights(model, config.train.seed)
    if model.library:
        from trainer.library.check import oracle

        return oracle(model.library, DTYPES[precision]), fresh
    units: list[plain.PlainUnit] = [partial(plain.emulated_unit, model.hidden)] * len(model.units)
    if model.architecture:
        numbers, scale = asdict(model.architecture), lora_scale(config.lora)
        units = [plain.TransformerUnit(unit.name, numbers, scale) for unit in model.units]
    elif model.kind == "custom":
        modules, fresh = users_units(config.model, config.train.seed, range(len(model.units)))
        units = [partial(plain.users_unit, Seeded(m, str(n))) for n, m in modules.items()]
    names = [[param.name for param in unit.params] for unit in model.units]
    return plain.PlainModel(list(zip(units, names, strict=True))), fresh


class _PlainProcess:
    """In bf16 it has what every mixed-precision trainer has: fp32 masters and accumulators."""

    def __init__(self, config: Config, model: ModelSpec, layout: Layout, world: World) -> None:
        self._config, self._model, self._layout, self._device = config, model, layout, world.device
        self._world = world
        self._data = open_data(config, model.vocab)[0]

    def run(self, precision: str, optim: OptimConfig, steps: int) -> list[_Step]:
        specs, size = self._model.params, self._layout.global_batch_size
        oracle, fresh = plain_model(self._config, self._model, precision)
        source = initial_weights(self._config, self._model, fresh)
        dtypes = {n: getattr(torch, p.dtype) for n, p in specs.items() if p.dtype}
        masters = {
            n: source(p, p.shard()).to(dtypes.get(n, torch.float32)) for n, p in specs.items()
        }
        trained, results = [name for name, spec in specs.items() if spec.trainable], []
        for step in range(steps):
            weights = {
                n: w.detach()
                .to(dtypes.get(n, DTYPES[precision]))
                .requires_grad_(specs[n].trainable)
                for n, w in masters.items()
            }
            totals = {name: torch.zeros_like(masters[name]) for name in trained}
            sequences, terms = self._data.read(step * size, size), []
            draw = self._config.train.seed, step + 1
            for batch in microbatches(sequences, self._layout.micro_batch_size, self._device, draw):
                self._world.doing(f"running step {step + 1} of one plain process")
                losses = oracle.losses(weights, batch)
                grads = torch.autograd.grad(
                    losses.sum(), [weights[n] for n in trained], materialize_grads=True
                )
                for name, grad in zip(trained, grads, strict=True):
                    totals[name] += grad
                terms.append(losses.detach().double())
            count = max(1, int((sequences.labels != IGNORED).sum()))
            norm = _norm(*totals.values()) / count
            for name, total in totals.items():
                total /= count * max(1, norm / optim.clip)
                masters[name] = masters[name] - optim.lr * total
            updated = {name: masters[name] for name in trained}
            shares = torch.cat(terms) / count
            results.append(_Step(shares.sum().item(), norm, totals, updated, count, shares))
        return results


def _norm(*tensors: Tensor) -> float:
    return math.hypot(*(tensor.double().norm().item() for tensor in tensors))


def _on_host(part: Fragment) -> Fragment:
    """Copies, because a pickled view would carry its whole buffer."""
    weight, gradient = (t.to("cpu", copy=True) for t in (part.values["weight"], part.gradient))
    return replace(part, values={"weight": weight}, gradient=gradient)


def _assemble(parts: list[Fragment], like: _Step) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A value that no rank holds is NaN, and so is one whose copies differ in any bit."""
    wholes = [{n: torch.full_like(w, math.nan) for n, w in like.weights.items()} for _ in range(2)]
    for part in sorted(parts, key=lambda part: not part.primary):
        for whole, values in zip(wholes, (part.gradient, part.values["weight"]), strict=True):
            shard = whole[part.param.name][part.shard.index(part.param.shape)]
            flat = shard.flatten()
            run = flat[part.offset : part.offset + len(values)]
            run.copy_(values if part.primary else torch.where(run == values, run, math.nan))
            shard.copy_(flat.view_as(shard).clone())
    return wholes[0], wholes[1]


def _checks(n: int, ours: _Step, exact: list[_Step], rounded: list[_Step] | None) -> list[Check]:
    truth = exact[n]
    loss_room, norm_room = (1.01e-5 * abs(value) for value in (truth.loss, truth.grad_norm))
    if rounded:
        loss_room += _loss_scatter(exact, rounded)
        # One number's error can be near zero by luck, so the norm takes the whole gradient's.
        error = _relative_error(rounded[n].gradients, truth.gradients)
        norm_room += _allowed_ratio(truth.tokens) * truth.grad_norm * error
    checks = [
        Check(n + 1, "loss", None, abs(ours.loss - truth.loss), loss_room),
        Check(n + 1, "grad_norm", None, abs(ours.grad_norm - truth.grad_norm), norm_room),
    ]
    for quantity in ("gradients", "weights"):
        found, wanted = getattr(ours, quantity), getattr(truth, quantity)
        whole, each = _norm(*wanted.values()), []
        other = getattr(rounded[n], quantity) if rounded else wanted
        typical = _relative_error(other, wanted)
        for name, tensor in wanted.items():
            size = _norm(tensor)
            usual = typical * (size if tensor.numel() >= _FEW_VALUES else whole)
            ratio = _allowed_ratio(min(truth.tokens, max(tensor.numel(), _FEW_VALUES)))
            room = 1e-5 * size + 1e-7 * whole + ratio * max(_norm(other[name] - tensor), usual)
            each.append(Check(n + 1, quantity, name, _norm(found[name] - tensor), room))
        checks.append(max(each, key=lambda check: check.share))
    return checks


def _allowed_ratio(terms: int) -> float:
    """How many times the plain process's rounding error ours may be: 2, and what chance adds.

    The logarithm of the ratio of two errors of so many independent terms each has a standard
    deviation of about 1 / sqrt(terms). Three of those are allowed.
    """
    return 2 * math.exp(3 / math.sqrt(terms))


def _loss_scatter(exact: list[_Step], rounded: list[_Step]) -> float:
    """How far bf16 may move a step's loss.

    Where the tokens err independently, their many errors give the loss's standard deviation, and
    five of those are allowed. Repeated text errs alike, which only the few steps' totals show.
    """
    errors = torch.stack([x.terms - y.terms for x, y in zip(exact, rounded, strict=True)])
    independent = 2.5 * _allowed_ratio(max(1, int(errors.count_nonzero()))) * _norm(errors)
    alike = _allowed_ratio(STEPS) * _norm(errors.sum(1))
    return max(independent, alike) / math.sqrt(STEPS)


def _relative_error(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> float:
    error = math.hypot(*(_norm(found[name] - tensor) for name, tensor in wanted.items()))
    return error / _norm(*wanted.values()) if error else 0.0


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
        f"{'step':<6}{'quantity':<11}{'difference':>11}{'tolerance':>11}  nearest to its tolerance"
    ]
    for c in checks:
        note = f"{c.parameter or ''}{'' if c.matches else '  DIFFERS'}"
        lines.append(
            f"{c.step:<6}{c.quantity:<11}{c.difference:>11.1e}{c.tolerance:>11.1e}  {note}".rstrip()
        )
    mesh, emulated = layout.mesh, " (emulated)" if config.model.kind == "emulated" else ""
    lines.append(
        f"pp{mesh.pp} x tp{mesh.tp} x dp{mesh.dp}, {layout.schedule.name}, {config.train.precision}"
        f"{emulated}: {'matches' if matches else 'DIFFERS from'} one plain process over {STEPS} "
        "clipped SGD steps."
    )
    return "\n".join(lines)
