"""How far the mesh's steps may lie from the plain process's. docs/verify.md gives the reasons."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trainer.training.plain import Ranking

_FEW_VALUES = 32  # in fewer, two sound processes' rounding errors often differ twofold


@dataclass
class Step:
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]  # after clipping
    weights: dict[str, Tensor]  # after the update
    tokens: int = 0  # those that are supervised
    terms: Tensor = field(default_factory=Tensor)  # of the loss, which they add up to
    router_loss: float | None = None
    choices: dict[str, Tensor] = field(default_factory=dict)  # that the mesh's routers made
    rankings: dict[tuple[str, int], Ranking] = field(default_factory=dict)  # of the plain routers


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


def norm(*tensors: Tensor) -> float:
    return math.hypot(*(tensor.double().norm().item() for tensor in tensors))


def checks(steps: Iterable[tuple[Step, Step, Step | None]]) -> list[Check]:
    """Each step comes from the mesh, and from the plain process in fp32 and perhaps in bf16."""
    found: list[Check] = []
    errors = []
    for number, (ours, exact, rounded) in enumerate(steps, 1):
        found += _step_checks(number, ours, exact, rounded)
        errors += [exact.terms - rounded.terms] if rounded else []
    scatter = _loss_scatter(torch.stack(errors)) if errors else 0.0
    return [replace(c, tolerance=c.tolerance + scatter * (c.quantity == "loss")) for c in found]


def _step_checks(number: int, ours: Step, exact: Step, rounded: Step | None) -> Iterator[Check]:
    # One number's error can be near zero by luck, so these take that of the whole gradient.
    error = _relative_error(rounded.gradients, exact.gradients) if rounded else 0.0
    for quantity in ("loss", "router_loss", "grad_norm"):
        if (value := getattr(exact, quantity)) is not None:
            room = 1.01e-5 + (quantity != "loss") * _allowed_ratio(exact.tokens) * error
            difference = abs(getattr(ours, quantity) - value)
            yield Check(number, quantity, None, difference, room * abs(value))
    for quantity in ("gradients", "weights"):
        found, wanted = getattr(ours, quantity), getattr(exact, quantity)
        whole, each = norm(*wanted.values()), []
        other = getattr(rounded, quantity) if rounded else wanted
        typical = _relative_error(other, wanted)
        for name, tensor in wanted.items():
            size = norm(tensor)
            usual = typical * (size if tensor.numel() >= _FEW_VALUES else whole)
            ratio = _allowed_ratio(min(exact.tokens, max(tensor.numel(), _FEW_VALUES)))
            room = 1e-5 * size + 1e-7 * whole + ratio * max(norm(other[name] - tensor), usual)
            each.append(Check(number, quantity, name, norm(found[name] - tensor), room))
        yield max(each, key=lambda check: check.share)
    if routers := {name for name, _ in exact.rankings}:
        each = [_routing_check(number, name, exact, rounded or exact) for name in sorted(routers)]
        yield max(each, key=lambda check: check.share)


def _routing_check(number: int, router: str, exact: Step, rounded: Step) -> Check:
    """Rounding can swap two scores only if they lie within twice its largest error in a score."""
    keys = [key for key in exact.rankings if key[0] == router]
    scores, others = (
        torch.cat([step.rankings[key].scores.flatten() for key in keys])
        for step in (exact, rounded)
    )
    finite = scores.isfinite() & others.isfinite()  # a router may bar some experts
    largest, error = (float(x[finite].abs().max()) for x in (scores, others - scores))
    room = 2 * (1e-5 * largest + _allowed_ratio(exact.tokens) * error)
    return Check(number, "routing", router, max(exact.rankings[k].shortfall for k in keys), room)


def _allowed_ratio(terms: int) -> float:
    """How many times the plain process's rounding error ours may be: 2, and what chance adds.

    The logarithm of the ratio of two errors of so many independent terms each has a standard
    deviation of about 1 / sqrt(terms). Three of those are allowed.
    """
    return 2 * math.exp(3 / math.sqrt(terms))


def _loss_scatter(errors: Tensor) -> float:
    """How far bf16 may move a step's loss.

    Where the tokens err independently, their many errors give the loss's standard deviation, and
    five of those are allowed. Repeated text errs alike, which only the few steps' totals show.
    """
    independent = 2.5 * _allowed_ratio(max(1, int(errors.count_nonzero()))) * norm(errors)
    alike = _allowed_ratio(len(errors)) * norm(errors.sum(1))
    return max(independent, alike) / math.sqrt(len(errors))


def _relative_error(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> float:
    error = math.hypot(*(norm(found[name] - tensor) for name, tensor in wanted.items()))
    return error / norm(*wanted.values()) if error else 0.0
