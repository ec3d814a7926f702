"""How far the mesh's steps may lie from the plain process's. docs/verify.md gives the reasons."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.verify.oracle import Ranking

_RUN = 2**17  # values that are compared at a time, so that their copies stay in the cache
_FEW_VALUES = 32  # in fewer, two sound processes' rounding errors often differ twofold
_USUAL_BF16_ERROR = 0.02  # of a gradient. A model with less does not magnify rounding


@dataclass
class Step:
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]  # after clipping
    weights: dict[str, Tensor]  # after the update
    tokens: int = 0  # those that are supervised
    terms: Tensor = field(default_factory=Tensor)  # of the loss, which they add up to
    router_loss: float | None = None
    z_loss: float | None = None
    biases: dict[str, Tensor] = field(default_factory=dict)  # the routing biases, if they move
    choices: dict[str, Tensor] = field(default_factory=dict)  # that the mesh's routers made
    rankings: dict[tuple[str, int], Ranking] = field(default_factory=dict)  # of the plain routers


class Versions(NamedTuple):
    """One step from the same weights: on the mesh, and in the plain process."""

    ours: Step
    exact: Step  # in fp32
    rounded: Step | None  # in bf16, if the mesh is
    samples: Iterator[Step]  # in the mesh's precision, each rounded otherwise and taken on demand


@dataclass(frozen=True)
class Check:
    """One number or tensor of the mesh, against the plain process's."""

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
    return math.hypot(*(run.double().norm().item() for each in tensors for run in _runs(each)))


def _distance(found: Tensor, wanted: Tensor) -> float:
    if found is wanted:
        return 0.0
    return math.hypot(*(norm(a - b) for a, b in zip(_runs(found), _runs(wanted), strict=True)))


def _runs(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.flatten().split(_RUN)


def checks(steps: Iterable[Versions]) -> list[Check]:
    """For each step and quantity, the check that comes nearest to its tolerance."""
    found: list[Check] = []
    errors = []
    for number, versions in enumerate(steps, 1):
        # Once a step differs the verdict stands, and more measurements would only take time.
        if not _all_match(found):
            versions = versions._replace(samples=iter(()))
        for _, own in groupby(_measured_checks(number, versions), lambda c: c.quantity):
            found.append(max(own, key=lambda check: check.share))
        if versions.rounded:
            errors.append(versions.exact.terms - versions.rounded.terms)
    scatter = _loss_scatter(pad_sequence(errors, batch_first=True)) if errors else 0.0
    return [replace(c, tolerance=c.tolerance + scatter * (c.quantity == "loss")) for c in found]


def _all_match(found: list[Check]) -> bool:
    """The loss is left out, since its tolerance is known only after the last step."""
    return all(check.matches for check in found if check.quantity != "loss")


def _measured_checks(number: int, versions: Versions) -> list[Check]:
    """Before a tensor is said to differ, the model's rounding error is measured on all samples.

    Where a few tokens make most of that error, as in linear attention, one measurement may be a
    tenth of the next. Even in fp32 it may then exceed the fixed tolerance.
    """
    ours, exact, rounded, samples = versions
    found = list(_step_checks(number, ours, exact, rounded))
    if rounded and _relative_error(rounded.gradients, exact.gradients) <= _USUAL_BF16_ERROR:
        return found
    while not _all_match(found) and (sample := next(samples, None)):
        pairs = zip(found, _step_checks(number, ours, exact, sample), strict=True)
        found = [max(pair, key=lambda check: check.tolerance) for pair in pairs]
        del sample  # the next one needs its memory
    return found


def _step_checks(number: int, ours: Step, exact: Step, rounded: Step | None) -> Iterator[Check]:
    # One number's error can be near zero by luck, so these take that of the whole gradient.
    error = _relative_error(rounded.gradients, exact.gradients) if rounded else 0.0
    for quantity in ("loss", "router_loss", "z_loss", "grad_norm"):
        if (value := getattr(exact, quantity)) is not None:
            room = 1.01e-5 + (quantity != "loss") * allowed_ratio(exact.tokens) * error
            difference = abs(getattr(ours, quantity) - value)
            # Terms of both signs may cancel, but their rounding errors do not.
            size = exact.terms.abs().sum().item() if quantity == "loss" else abs(value)
            yield Check(number, quantity, None, difference, room * size)
    for quantity in ("gradients", "weights"):
        found = getattr(ours, quantity)
        wanted = getattr(exact, quantity)
        sizes = {name: norm(tensor) for name, tensor in wanted.items()}
        whole = math.hypot(*sizes.values())
        other = getattr(rounded, quantity) if rounded else wanted
        errors = {name: _distance(other[name], tensor) for name, tensor in wanted.items()}
        typical = math.hypot(*errors.values()) / whole if any(errors.values()) else 0.0
        for name, tensor in wanted.items():
            size = sizes[name]
            usual = typical * (size if tensor.numel() >= _FEW_VALUES else whole)
            ratio = allowed_ratio(min(exact.tokens, max(tensor.numel(), _FEW_VALUES)))
            room = 1e-5 * size + 1e-7 * whole + ratio * max(errors[name], usual)
            yield Check(number, quantity, name, _distance(found[name], tensor), room)
    for name, bias in exact.biases.items():
        yield Check(number, "biases", name, norm(ours.biases[name] - bias), 2e-7 * norm(bias))
    for router in sorted({name for name, _ in exact.rankings}):
        yield _routing_check(number, router, exact, rounded or exact)


def _routing_check(number: int, router: str, exact: Step, rounded: Step) -> Check:
    """Rounding can swap two scores only if they lie within twice its largest error in a score."""
    keys = [key for key in exact.rankings if key[0] == router]
    scores, others = (
        torch.cat([step.rankings[key].scores.flatten() for key in keys])
        for step in (exact, rounded)
    )
    finite = scores.isfinite() & others.isfinite()  # a router may bar some experts
    largest, error = (float(x[finite].abs().max()) for x in (scores, others - scores))
    room = 2 * (1e-5 * largest + allowed_ratio(exact.tokens) * error)
    return Check(number, "routing", router, max(exact.rankings[k].shortfall for k in keys), room)


def allowed_ratio(terms: int) -> float:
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
    independent = 2.5 * allowed_ratio(max(1, int(errors.count_nonzero()))) * norm(errors)
    alike = allowed_ratio(len(errors)) * norm(errors.sum(1))
    return max(independent, alike) / math.sqrt(len(errors))


def _relative_error(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> float:
    error = math.hypot(*(_distance(found[name], tensor) for name, tensor in wanted.items()))
    return error / norm(*wanted.values()) if error else 0.0
