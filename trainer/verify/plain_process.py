"""Takes the steps of `verify` in one plain process, on rank 0."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from trainer.config.schema import Config, OptimConfig
from trainer.data.sequences import Dataset
from trainer.models.balancing import bias_rate, routing_biases
from trainer.models.units import ModelSpec
from trainer.nn.batch import microbatches
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.training.reference.scorer import scorer_of
from trainer.verify import oracle as plain
from trainer.verify.biases import moved_bias
from trainer.verify.comparison import Check, Step, Versions, norm
from trainer.verify.custom_loss import check_loss_is_sum
from trainer.verify.inputs import PlainStep, plain_step
from trainer.verify.losses import PLAIN_LOSSES, PlainDocument
from trainer.verify.models import first_masters, in_precision, plain_model
from trainer.verify.reference import reference_checks, with_teacher_labels
from trainer.verify.rounding import nudged, samples

_STEP_LENGTH = 0.05  # the norm of a clipped update: far above the tolerance, and short of chaos


def _sgd(lr: float, clip: float) -> OptimConfig:
    return OptimConfig("sgd", lr, [0.0, 0.0], weight_decay=0.0, clip=clip)


class PlainProcess:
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

    def check_reference(self, count: int) -> list[Check]:
        if not (scorer := scorer_of(self._config, self._model)):
            return []
        steps = [self._read(number).inputs for number in range(count)]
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
            others = samples(partial(step, precision), precision, self._device)
            yield Versions(ours, exact, rounded, others)
            for name, weight in ours.weights.items():
                masters[name] = _finite(weight, exact.weights[name])
            for name, bias in ours.biases.items():
                masters[name] = _finite(bias, exact.biases[name])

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
        for name, weight in trained.items():
            weight.register_post_accumulate_grad_hook(partial(_accumulate, totals[name]))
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
            objective.backward(inputs=[*trained.values()])
            terms.append(losses.detach().double())
            router_loss += uneven.item()
        length = norm(*totals.values()) / count
        # The norm has a check of its own. Clipping by another would pass its error to every tensor.
        clipped = ours.grad_norm if ours and math.isfinite(ours.grad_norm) else length
        for total in totals.values():
            total /= count * max(1, clipped / optim.clip)
        updated = {name: masters[name].sub(total, alpha=optim.lr) for name, total in totals.items()}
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
                weight = nudged(weight, precision, generator)
            weights[name] = weight.requires_grad_(self._model.params[name].trainable)
        return weights


def _finite(values: Tensor, others: Tensor) -> Tensor:
    return values if values.sum().isfinite() else values.where(values.isfinite(), others)


def _accumulate(total: Tensor, weight: Tensor) -> None:
    """Each gradient is freed at once, so that the next one reuses its memory."""
    assert weight.grad is not None
    total += weight.grad
    weight.grad = None
