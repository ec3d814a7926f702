"""Finds the mixtures of experts that go through the library's experts interface."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Mixture(NamedTuple):
    path: str  # of the experts, within their layer
    experts: Any  # the module that holds the stacked weights
    parent: nn.Module  # the module that routes tokens and calls the experts
    router: nn.Module | None  # where the model says which module gives the router's logits
    logits_index: int
    gives_probabilities: bool = False  # whether the router returns those in place of logits

    @property
    def projections(self) -> tuple[str, str]:
        return "gate_up_proj" if self.experts.has_gate else "up_proj", "down_proj"

    @property
    def stacks(self) -> list[str]:
        """The parameters that ep divides. Any other, such as a norm's, is whole on every rank."""
        biases = (f"{name}_bias" for name in self.projections if self.experts.has_bias)
        return [*self.projections, *biases]

    def logits(self, result: Any) -> Tensor:
        """The logits in what the router returns, with a row for each token."""
        found = (result if isinstance(result, Tensor) else result[self.logits_index]).flatten(0, -2)
        if self.gives_probabilities:
            return found.float().clamp(min=torch.finfo(torch.float32).tiny).log()
        return found

    @property
    def prefix(self) -> str:
        """With which the paths within `parent` begin."""
        return self.path[: self.path.rfind(".") + 1]

    @property
    def chooser(self) -> nn.Module:
        """The module whose top-k choose the experts. A layer's own forward cannot be wrapped."""
        return self.parent if self.prefix or self.router is None else self.router

    def holds(self, path: str) -> bool:
        """Whether a tensor of the layer lies within `parent`."""
        return path.startswith(self.prefix)


def mixtures_in(
    model: Any, layers: nn.ModuleList, router_output: str | None = None
) -> list[list[Mixture]]:
    """The mixtures of each layer."""
    gives_probabilities = router_output == "probabilities"
    declared = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
    found = [outputs.get("router_logits") for outputs in declared]
    recorders = [r for each in found for r in (each if isinstance(each, list) else [each]) if r]
    return [list(_mixtures(layer, recorders, gives_probabilities)) for layer in layers]


def _mixtures(
    layer: nn.Module, recorders: list[Any], gives_probabilities: bool
) -> Iterator[Mixture]:
    for path, module in layer.named_modules():
        if hasattr(module, "_is_expert_parallel") and hasattr(module, "has_gate"):
            parent = layer.get_submodule(path.rpartition(".")[0])
            yield Mixture(path, module, parent, *_router(layer, recorders), gives_probabilities)


def _router(layer: nn.Module, recorders: list[Any]) -> tuple[nn.Module | None, int]:
    for recorder in recorders:
        kind = getattr(recorder, "target_class", None) or ()
        for path, module in layer.named_modules():
            if isinstance(module, kind) and (recorder.layer_name or "") in f".{path}":
                return module, recorder.index
    return None, 0
