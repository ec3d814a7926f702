"""The self-check: a shrunken copy, split and packed, against the whole model on each document."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.backends.transformers import attention
from trainer.backends.transformers.hidden_state import first_fp32_layer
from trainer.backends.transformers.mixtures import mixtures_in
from trainer.backends.transformers.probe import one_document, outline, side_channel
from trainer.backends.transformers.routers import examine_routers
from trainer.backends.transformers.shrink import shrunken
from trainer.backends.transformers.skeleton import (
    Json,
    Refused,
    layer_kinds,
    layers_of,
    model_class,
    size_of,
    skeleton,
    stored_tensors,
)
from trainer.backends.transformers.split import Split
from trainer.backends.transformers.state import follows_length
from trainer.backends.transformers.structure import unit_specs
from trainer.backends.transformers.units import LibraryUnit, seed_document
from trainer.data.sequences import IGNORED, Sequences
from trainer.models.blocks.library import LibraryModel
from trainer.nn.batch import Batch, microbatches
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.unit import lone_context
from trainer.verify.transformers_oracle import WholeModel

_LENGTH = 24
_MOST_VALUES = 100_000_000  # in the layers and tables of a shrunken copy
_SMALL_VALUES = 2**16
_TOLERANCE = 1e-3  # of a gradient's norm. Rounding stays far below this, and a leak far above.


class Verdict(NamedTuple):
    attention: str
    packs: bool
    own_experts: bool
    router_loss: bool = False
    unchecked: str = ""  # why no shrunken copy could be run, if none could
    first_fp32_layer: int | None = None
    router_output: str | None = None
    routing_biases: tuple[str, ...] = ()

    def applied_to(self, model: LibraryModel) -> LibraryModel:
        found = {k: v for k, v in self._asdict().items() if k != "unchecked"}
        found["routing_biases"] = tuple(self.routing_biases)  # the cache gives a list
        return replace(model, **found)


class _Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


def self_check(model: Any, seq_len: int, unfused: bool) -> Verdict:
    """The fastest way to run this skeleton's model that gives the library's own results."""
    kinds = set(layer_kinds(model, sizes=False))
    length = min(_LENGTH, seq_len)
    failures = []
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for settings in shrunken(model, seq_len, length):
            try:
                trial = _Trial(settings, length, kinds)
            except Refused:
                raise
            except Exception as error:  # these sizes do not go together
                failures.append(" ".join(str(error).split())[:200].rstrip(".") or repr(error))
                continue
            return trial.verdict(unfused)
    sparse = any(mixtures_in(model, layers_of(model)))
    return Verdict("eager", packs=False, own_experts=sparse, unchecked=failures[0])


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


class _Trial:
    def __init__(self, settings: Json, length: int, kinds: set[Any]) -> None:
        self._settings = settings
        self._length = length
        self._whole = whole = skeleton(settings, "eager")
        self._layers = layers_of(whole)
        size = size_of(self._layers) + size_of(whole.get_input_embeddings())
        if size > _MOST_VALUES or not kinds <= set(layer_kinds(whole, sizes=False)):
            raise ValueError("the copy is too large, or lacks a kind of layer")
        self._outline = outline(LibraryModel(json.dumps(settings)))
        names = {p.name for unit in unit_specs(whole, self._outline) for p in unit.params}
        torch.manual_seed(0)
        # The large weights that text does not use are left out. A small one may have been missed.
        kept = (x for x in stored_tensors(whole) if x[1] in names or x[2].numel() <= _SMALL_VALUES)
        self._weights = {name: _random(tensor) for _, name, tensor in kept}
        self._batch = _packed_batch(length, self._outline.model.vocab)
        self._refuse_state()
        self._eager = self._reference("eager")
        self._draws = self._examine()

    def verdict(self, unfused: bool) -> Verdict:
        whole = self._whole
        kernels = {
            attention.NAME: whole._supports_attention_backend and not unfused,
            "sdpa": whole._supports_sdpa and not unfused,
            "eager": True,
        }
        # Dropout is seeded for each document, so a model that draws is never packed.
        ways = [
            Verdict(kernel, packs, own_experts)
            for own_experts in dict.fromkeys([any(mixtures_in(whole, self._layers)), False])
            for kernel, offered in kernels.items()
            for packs in (True, False)
            if offered and not (packs and self._draws)
        ]
        for way in ways:
            try:
                difference = self._difference(way)
            except Exception as error:
                difference = f"it fails with {type(error).__name__}: {error}"
            if difference is None:
                tokens = self._batch.tokens[:1, :2]
                way = self._with_routers(way) if way.own_experts else way
                return way._replace(
                    first_fp32_layer=first_fp32_layer(self._settings, self._weights, tokens),
                )
        self._name_side_channel()
        raise Refused(f"It is not the same model once it is split into layers: {difference}.")

    def _with_routers(self, way: Verdict) -> Verdict:
        def forward(model: Any, weights: Mapping[str, Tensor]) -> None:
            whole = WholeModel(model, layers_of(model), seed_document)
            whole.logprobs(weights, one_document(self._batch.tokens[:1]))

        found = examine_routers(self._settings, self._weights, forward)
        return way._replace(
            router_loss=found.has_loss, router_output=found.output, routing_biases=found.biases
        )

    def _oracle(self, kernel: str) -> WholeModel:
        whole = oracle(replace(self._outline.model, attention=kernel), torch.float32)
        whole.recomputes = False
        return whole

    def _reference(self, kernel: str) -> _Result:
        weights = {n: w.clone().requires_grad_(w.requires_grad) for n, w in self._weights.items()}
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        loss = -self._oracle(kernel).logprobs(weights, self._batch).sum()
        grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        if not all(grad.isfinite().all() for grad in grads):
            raise ValueError("the copy's gradients are not finite")
        return _Result(loss.item(), dict(zip(trained, grads, strict=True)))

    @torch.no_grad()
    def _refuse_state(self) -> None:
        """A document's loss must not follow from the calls before it, in training or evaluation.

        Both lengths lie beyond the shrunken context, where RoPE and its like begin to adapt.
        """
        model = skeleton(self._settings, "eager")
        whole = WholeModel(model, layers_of(model), seed_document)
        whole.recomputes = False
        weights = {name: weight.clone() for name, weight in self._weights.items()}

        def logprobs(sequence: int, length: int, training: bool = True) -> Tensor:
            model.train(training)
            batch = one_document(self._batch.tokens[sequence, None, :length])
            found = whole.logprobs(weights, batch)
            for name, weight in weights.items():
                if not torch.equal(weight, self._weights[name]):
                    raise Refused(f"It changes {name} as it runs, which replicas would not share.")
            return found

        shorter = max(1, self._length // 2)
        first = logprobs(0, shorter)
        for training in (True, False):
            logprobs(1, self._length, training)
            if not torch.allclose(first, logprobs(0, shorter), 1e-6, 1e-6, equal_nan=True):
                raise Refused(
                    "It keeps state from one call to the next, so a document's loss would depend "
                    "on the documents before it."
                )

    @torch.no_grad()
    def _examine(self) -> bool:
        """Refuse a model that is not causal, and return whether it draws random numbers."""
        whole = self._oracle("eager")
        tokens = self._batch.tokens[:1]
        half = self._length // 2
        changed = torch.cat([tokens[:, :half], tokens[:, half:].flip(1)], 1)
        first, other_end, other_seed = (
            whole.logprobs(self._weights, replace(one_document(each, seed), labels=tokens))
            for each, seed in ((tokens, 0), (changed, 0), (tokens, 1))
        )
        if not torch.allclose(first[:half], other_end[:half], rtol=1e-4, atol=1e-4):
            raise Refused("It is not causal: a token's logits depend on later tokens.")
        return not torch.equal(first, other_seed)

    def _difference(self, way: Verdict) -> str | None:
        wanted = self._eager
        if self._draws and way.attention == "sdpa":  # it may draw other masks than eager does
            wanted = self._reference("sdpa")
        found = self._split(way.applied_to(self._outline.model))
        whole = math.hypot(*(grad.norm().item() for grad in wanted.gradients.values()))
        if not abs(found.loss - wanted.loss) <= _TOLERANCE / 10 * wanted.loss:
            return f"a shrunken copy's loss is {found.loss:.6g} in place of {wanted.loss:.6g}"
        for name, grad in wanted.gradients.items():
            room = _TOLERANCE * (grad.norm() + whole / 1000)
            if not (found.gradients.get(name, 0) - grad).norm() <= room:
                return f"the gradient of {name} differs"
        return None

    def _split(self, model: LibraryModel) -> _Result:
        """Neighbouring units get different copies of the model, as on different ranks."""
        specs = unit_specs(self._whole, self._outline._replace(model=model))
        ranks = [lone_context(torch.float32, self._length) for _ in range(4)]
        for context in ranks:
            context.source = lambda param, shard: self._weights[param.name].detach()
        x = self._batch.tokens
        step = ranks[3].step
        for n, spec in enumerate(specs):
            context = ranks[{"embedding": 2, "head": 3}.get(spec.kind, n % 2)]
            unit = LibraryUnit(spec, context)
            for param in unit.own.values():
                if param.requires_grad and "accumulator" not in vars(param):
                    attach_accumulator(param, torch.zeros_like(param))
            x = unit(x, replace(self._batch))
        torch.autograd.backward(step.collect().losses)
        gradients: dict[str, Tensor] = {}
        for name, param in (pair for context in ranks for pair in context.parameters.items()):
            if param.requires_grad:
                gradients[name] = gradients.get(name, 0) + accumulator(param)
        return _Result(x.item(), gradients)

    @torch.no_grad()
    def _name_side_channel(self) -> None:
        """Refuse an argument of a layer that holds tensors only once earlier layers have run."""
        batch = one_document(self._batch.tokens[:1])
        model = skeleton(self._settings, "eager")
        split = Split(self._outline.model, lone_context(torch.float32, self._length))
        calls = iter(split.calls(batch, [batch])[0])

        def compare(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            call = next(calls)
            recorded = dict([*enumerate(call.args, 2), *call.kwargs.items()])
            for name, value in [*enumerate(args[1:], 2), *kwargs.items()]:
                if name in recorded and _shapes(value) != _shapes(recorded[name]):
                    raise side_channel(name)

        for layer in layers_of(model):
            layer.register_forward_pre_hook(compare, with_kwargs=True)
        WholeModel(model, layers_of(model), seed_document).logprobs(self._weights, batch)


def _shapes(value: Any) -> list[torch.Size]:
    def tensors(value: Any) -> Iterator[Tensor]:
        for leaf in tree_leaves(value):
            if isinstance(leaf, Mapping):
                yield from tensors(dict(leaf))
            elif isinstance(leaf, Tensor):
                yield leaf

    return [tensor.shape for tensor in tensors(value)]


def _random(tensor: Tensor) -> Tensor:
    """Weights large enough that every part of the model matters. A buffer keeps its values."""
    if not tensor.is_meta:
        return tensor
    values = torch.randn(tensor.shape)
    values = values * tensor.shape[-1] ** -0.5 / 2 if tensor.dim() > 1 else 0.5 + values / 8
    return values.requires_grad_(tensor.requires_grad)


def _packed_batch(length: int, vocab: int) -> Batch:
    """Two sequences, with a document of a single token, and padding at the end."""
    tokens, labels = np.random.default_rng(0).integers(vocab, size=(2, 2, length))
    padding = slice(length - length // 8, length)
    tokens[1, padding] = 0
    labels[1, padding] = IGNORED
    cuts = [length * 5 // 8, length * 5 // 8 + 1], [length // 6]
    positions = [np.concatenate([*map(np.arange, np.diff([0, *c, length]))]) for c in cuts]
    sequences = Sequences(tokens, labels, np.stack(positions))
    return microbatches(sequences, 2, torch.device("cpu"), dropout_seed=(0, 0))[0]
