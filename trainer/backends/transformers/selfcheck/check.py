"""The self-check: a shrunken copy, split and packed, against the whole model on each document."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.backends.transformers.mixing import attention
from trainer.backends.transformers.mixtures import mixtures_in
from trainer.backends.transformers.probe import one_document, outline, side_channel
from trainer.backends.transformers.routers import examine_routers, find_biases
from trainer.backends.transformers.selfcheck.hidden_state import first_fp32_layer
from trainer.backends.transformers.selfcheck.shrink import shrunken, shrunken_for_trees
from trainer.backends.transformers.selfcheck.tree_check import (
    LONGEST,
    tree_verdict,
    unpacked_verdict,
)
from trainer.backends.transformers.selfcheck.trial import SmallModel
from trainer.backends.transformers.skeleton import (
    Json,
    Refused,
    layer_kinds,
    layers_of,
    size_of,
    skeleton,
)
from trainer.backends.transformers.split import Split
from trainer.backends.transformers.state import follows_length
from trainer.backends.transformers.units import seed_document
from trainer.data.sequences import IGNORED, Sequences
from trainer.models.blocks.library import LibraryModel
from trainer.nn.batch import Batch, microbatches
from trainer.nn.unit import lone_context
from trainer.verify.transformers_oracle import WholeModel

_LENGTH = 24
_WIDTH = 64
_MOST_VALUES = 100_000_000  # in the layers and tables of a shrunken copy


class Verdict(NamedTuple):
    attention: str
    packs: bool
    own_experts: bool
    router_loss: bool = False
    unchecked: str = ""  # why no shrunken copy could be run, if none could
    first_fp32_layer: int | None = None
    router_output: str | None = None
    routing_biases: tuple[str, ...] = ()
    packs_trees: bool = False
    why_unshared: str | None = "no copy of it could be shrunk for the self-check"
    why_no_trunks: str | None = why_unshared

    def applied_to(self, model: LibraryModel) -> LibraryModel:
        found = {k: v for k, v in self._asdict().items() if k != "unchecked"}
        found["routing_biases"] = tuple(self.routing_biases)  # the cache gives a list
        return replace(model, **found)


def self_check(model: Any, seq_len: int, longest: int | None, unfused: bool) -> Verdict:
    """The fastest way to run this skeleton's model that gives the library's own results.

    `longest` is the most positions that a document of a tree may have, if there is a limit.
    """
    kinds = set(layer_kinds(model, sizes=False))
    length = min(_LENGTH, seq_len)
    failures = []
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for_trees = shrunken_for_trees(model, longest, LONGEST, _WIDTH)
        for settings, tree_settings in zip(
            shrunken(model, seq_len, length, _WIDTH), for_trees, strict=True
        ):
            try:
                trial = _Trial(settings, length, kinds)
            except Refused:
                raise
            except Exception as error:  # these sizes do not go together
                failures.append(" ".join(str(error).split())[:200].rstrip(".") or repr(error))
                continue
            return _with_biases(trial.with_trees(trial.verdict(unfused), tree_settings), model)
    sparse = any(mixtures_in(model, layers_of(model)))
    return _with_biases(Verdict("eager", False, own_experts=sparse, unchecked=failures[0]), model)


def _with_biases(verdict: Verdict, model: Any) -> Verdict:
    return verdict._replace(routing_biases=find_biases(model)) if verdict.own_experts else verdict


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
        self._small = SmallModel(whole, self._outline)
        self._weights = self._small.weights
        self._batch = _packed_batch(length, self._outline.model.vocab)
        self._refuse_state()
        self._eager = self._small.reference("eager", self._batch)
        self._draws = self._examine()

    def verdict(self, unfused: bool) -> Verdict:
        whole = self._whole
        # Many models take any kernel without saying so.
        may_take_ours = whole._supports_attention_backend or whole._supports_sdpa
        kernels = {
            attention.NAME: may_take_ours and not unfused,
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

    def with_trees(self, way: Verdict, settings: Json) -> Verdict:
        if way.packs:
            passed = self._outline._replace(model=way.applied_to(self._outline.model))
            found = tree_verdict(settings, passed)
        else:
            found = unpacked_verdict(self._draws, follows_length(self._whole))
        return way._replace(**found._asdict())

    def _with_routers(self, way: Verdict) -> Verdict:
        def forward(model: Any, weights: Mapping[str, Tensor]) -> None:
            whole = WholeModel(model, layers_of(model), seed_document)
            whole.logprobs(weights, one_document(self._batch.tokens[:1]))

        found = examine_routers(self._settings, self._weights, forward)
        return way._replace(router_loss=found.has_loss, router_output=found.output)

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
        whole = self._small.oracle("eager")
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
            wanted = self._small.reference("sdpa", self._batch)
        model = way.applied_to(self._outline.model)
        return self._small.split(model, [self._batch], self._length, apart=True).difference(wanted)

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
