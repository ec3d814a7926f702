"""Finds how a model's experts can be balanced, by watching its routers run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.backends.transformers.mixtures import Mixture, mixtures_in
from trainer.backends.transformers.skeleton import Json, layers_of, skeleton
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.blocks.library import LibraryModel
from trainer.models.settings import ROUTER_WEIGHT

_LIFT = 64.0  # far above any score, so that no limit on groups of experts bars the lifted one

Forward = Callable[[Any, Mapping[str, Tensor]], object]  # runs a skeleton with these weights


class Routers(NamedTuple):
    output: Literal["logits", "probabilities"] | None = None  # if each gives one for each expert
    has_loss: bool = False  # whether the model itself has the router's loss, on a softmax


class _Routed(Exception):
    """Ends a mixture's forward once it has chosen its experts."""


def with_needed_loss(model: LibraryModel, source: ModelConfig) -> LibraryModel:
    """Routers with neither biases nor a loss get the loss if they are untrained, or on request."""
    is_wanted = source.config or source.router_loss
    if is_wanted and model.router_output and not model.routing_biases:
        return replace(model, router_loss=True)
    return model


def refuse_unbalanced(model: LibraryModel, source: ModelConfig) -> None:
    if source.config and not (model.router_loss or model.routing_biases or source.router_loss == 0):
        raise InputError(
            f"model.config={source.config} is a mixture whose load Stagewise cannot even out: it "
            "found no routing biases, and no logits for the router's loss. Untrained routers then "
            "collapse. Use another architecture, or accept that with model.router_loss=0."
        )


def balancing_notices(biases: Sequence[str], source: ModelConfig) -> list[str]:
    """For a model that has no router's loss of its own."""
    if source.config or source.router_loss or source.router_bias_rate:
        return []
    frozen = " Its routing biases stay as they are stored, unless model.router_bias_rate is set."
    return [
        f"The router's loss is off, because the model has no softmax router with a {ROUTER_WEIGHT}."
        + frozen * bool(biases)
    ]


class _Observer(TorchFunctionMode):
    """Notes the largest input of each row of every softmax, and what each top-k ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks: list[Tensor] = []
        self.ranked: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "softmax":
            self.peaks.append(args[0].amax(-1).flatten().float())
        elif func.__name__ == "topk":
            self.ranked.append(args[0].clone())
        return func(*args, **kwargs or {})


@torch.no_grad()
def examine_routers(settings: Json, weights: Mapping[str, Tensor], forward: Forward) -> Routers:
    """Look at what the model records as `router_logits`, which may be probabilities."""
    model = skeleton(settings, "eager")
    outputs: list[Tensor] = []

    def note(mixture: Mixture, router: Any, args: Any, result: Any) -> None:
        if (found := mixture.logits(result)).shape[1] == len(mixture.experts.down_proj):
            outputs.append(found.float())

    sparse = list(filter(None, mixtures_in(model, layers_of(model))))
    for mixture, *others in sparse:
        if others or mixture.router is None or mixture.router is mixture.parent:
            return Routers()
        mixture.router.register_forward_hook(partial(note, mixture))
    with _Observer() as seen:
        forward(model, weights)
    if len(outputs) != len(sparse):
        return Routers()
    if all(each.min() >= 0 and (each.sum(1) - 1).abs().max() < 1e-3 for each in outputs):
        return Routers("probabilities")
    has_weight = getattr(model.config.get_text_config(decoder=True), ROUTER_WEIGHT, None)
    by_softmax = all(any(map(each.amax(1).equal, seen.peaks)) for each in outputs)
    return Routers("logits", has_weight is not None and by_softmax)


@torch.no_grad()
def find_biases(model: Any) -> tuple[str, ...]:
    """Return the paths of a skeleton's routing biases within a layer.

    They are among its mixtures' stored vectors that no gradient trains. No weights are needed, so
    this also works for a model that cannot be shrunk. Text goes through a layer's first mixture,
    and any further one is for images.
    """
    layers = layers_of(model)
    x = torch.zeros(1, 2, model.get_input_embeddings().weight.shape[1])
    verdicts: dict[str, bool] = {}
    for layer, mixtures in zip(layers, mixtures_in(model, layers), strict=True):
        for path, tensor in layer.state_dict(keep_vars=True).items():
            is_vector = tensor.squeeze().dim() == 1 and tensor.is_floating_point()
            if is_vector and not tensor.requires_grad and path not in verdicts:
                verdicts[path] = any(_is_bias(m, path, x) for m in mixtures[:1] if m.holds(path))
    return tuple(path for path, is_bias in verdicts.items() if is_bias)


def _is_bias(mixture: Mixture, path: str, x: Tensor) -> bool:
    """A routing bias adds to its own expert's score for every token, and changes no other."""
    name = path.removeprefix(mixture.prefix)
    lower = _ranked_scores(mixture, name, _LIFT, x)
    higher = _ranked_scores(mixture, name, 2 * _LIFT, x)
    if lower is None or higher is None:
        return False
    lower[..., 0] += _LIFT
    return torch.allclose(lower, higher, atol=1e-4)


def _ranked_scores(mixture: Mixture, name: str, lift: float, x: Tensor) -> Tensor | None:
    """What a mixture ranks last before it calls its experts, if a vector's first value is `lift`.

    Only a ranking as wide as the vector counts.
    """

    def stop(*_: object) -> None:
        raise _Routed

    stored = mixture.parent.state_dict()
    tensors = {
        k: torch.zeros(()).expand(t.shape) for k, t in stored.items() if t.is_floating_point()
    }
    tensors[name] = torch.zeros(stored[name].shape)
    tensors[name].view(-1)[0] = lift
    # A parent that needs further arguments fails before it ranks anything, and so has no bias.
    with mixture.experts.register_forward_pre_hook(stop), _Observer() as seen, suppress(Exception):
        torch.func.functional_call(mixture.parent, tensors, x)
    width = stored[name].numel()
    return next((each for each in reversed(seen.ranked) if each.shape[-1] == width), None)
