"""A shrunken copy of a model with random weights, run whole by the library or split into units."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.backends.transformers.mixing import attention
from trainer.backends.transformers.mixtures import mixtures_in
from trainer.backends.transformers.probe import ProbeResult
from trainer.backends.transformers.skeleton import layers_of, model_class, skeleton, stored_tensors
from trainer.backends.transformers.state import follows_length
from trainer.backends.transformers.structure import unit_specs
from trainer.backends.transformers.units import LibraryUnit, seed_document
from trainer.models.blocks.library import LibraryModel
from trainer.nn.batch import Batch
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.unit import lone_context
from trainer.verify.transformers_oracle import WholeModel

_SMALL_VALUES = 2**16
_TOLERANCE = 1e-3  # of a gradient's norm. Rounding stays far below this, and a leak far above.


class Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]

    def difference(self, wanted: "Result") -> str | None:
        whole = math.hypot(*(grad.norm().item() for grad in wanted.gradients.values()))
        if not abs(self.loss - wanted.loss) <= _TOLERANCE / 10 * wanted.loss:
            return f"a shrunken copy's loss is {self.loss:.6g} in place of {wanted.loss:.6g}"
        for name, grad in wanted.gradients.items():
            room = _TOLERANCE * (grad.norm() + whole / 1000)
            if not (self.gradients.get(name, 0) - grad).norm() <= room:
                return f"the gradient of {name} differs"
        return None


def oracle(model: LibraryModel, dtype: torch.dtype, routing: Any = None) -> WholeModel:
    """The whole model, with the library's own attention and experts."""
    settings = json.loads(model.settings)
    kernel = model.attention
    if kernel == attention.NAME:
        kernel = "sdpa" if model_class(settings)._supports_sdpa else "eager"
    whole = skeleton(settings, kernel, dtype)
    plain = WholeModel(whole, layers := layers_of(whole), seed_document, model.lora_scale)
    plain.hides_padding = follows_length(whole)
    if routing:
        mixtures = mixtures_in(whole, layers, model.router_output) if model.own_experts else []
        plain.follow(routing, mixtures, model.router_loss)
    return plain


class SmallModel:
    """`whole` is the copy's skeleton, and `outline` what the probe has found in it."""

    def __init__(self, whole: Any, outline: ProbeResult) -> None:
        self._whole = whole
        self._outline = outline
        names = {p.name for unit in unit_specs(whole, outline) for p in unit.params}
        torch.manual_seed(0)
        # The large weights that text does not use are left out. A small one may have been missed.
        kept = (x for x in stored_tensors(whole) if x[1] in names or x[2].numel() <= _SMALL_VALUES)
        self.weights = {name: _random(tensor) for _, name, tensor in kept}

    def oracle(self, kernel: str) -> WholeModel:
        whole = oracle(replace(self._outline.model, attention=kernel), torch.float32)
        whole.recomputes = False
        return whole

    def reference(self, kernel: str, batch: Batch) -> Result:
        """The library's result on each document alone."""
        weights = {n: w.clone().requires_grad_(w.requires_grad) for n, w in self.weights.items()}
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        loss = -self.oracle(kernel).logprobs(weights, batch).sum()
        grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        if not all(grad.isfinite().all() for grad in grads):
            raise ValueError("the copy's gradients are not finite")
        return Result(loss.item(), dict(zip(trained, grads, strict=True)))

    def split(
        self, model: LibraryModel, batches: Sequence[Batch], seq_len: int, apart: bool
    ) -> Result:
        """If `apart`, neighbouring units get different copies of the model, as on other ranks."""
        specs = unit_specs(self._whole, self._outline._replace(model=model))
        ranks = [lone_context(torch.float32, seq_len) for _ in range(4 if apart else 1)]
        for context in ranks:
            context.source = lambda param, shard: self.weights[param.name].detach()
        units = []
        for n, spec in enumerate(specs):
            context = ranks[{"embedding": 2, "head": 3}.get(spec.kind, n % 2) % len(ranks)]
            units.append(LibraryUnit(spec, context))
            for param in units[-1].own.values():
                if param.requires_grad and "accumulator" not in vars(param):
                    attach_accumulator(param, torch.zeros_like(param))
        loss = 0.0
        roots = []
        for batch in batches:
            x = batch.tokens
            for unit in units:
                x = unit(x, replace(batch) if apart else batch)
            loss += x.item()
            roots.append([term for context in ranks for term in context.step.collect().losses])
        for own in reversed(roots):  # a trunk's backward follows its descendants'
            torch.autograd.backward(own)
        gradients: dict[str, Tensor] = {}
        for name, param in (pair for context in ranks for pair in context.parameters.items()):
            if param.requires_grad:
                gradients[name] = gradients.get(name, 0) + accumulator(param)
        return Result(loss, gradients)


def _random(tensor: Tensor) -> Tensor:
    """Weights large enough that every part of the model matters. A buffer keeps its values."""
    if not tensor.is_meta:
        return tensor
    values = torch.randn(tensor.shape)
    values = values * tensor.shape[-1] ** -0.5 / 2 if tensor.dim() > 1 else 0.5 + values / 8
    return values.requires_grad_(tensor.requires_grad)
