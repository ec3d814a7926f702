"""Finds the mixtures of experts that go through the library's experts interface."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class Mixture(NamedTuple):
    path: str  # of the experts, within their layer
    experts: Any  # the module that holds the stacked weights
    parent: nn.Module  # the module that routes tokens and calls the experts
    router: nn.Module | None  # where the model says which module gives the router's logits
    logits_index: int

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
        return (result if isinstance(result, Tensor) else result[self.logits_index]).flatten(0, -2)


def mixtures_in(model: Any, layers: nn.ModuleList) -> list[list[Mixture]]:
    """The mixtures of each layer."""
    declared = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
    found = [outputs.get("router_logits") for outputs in declared]
    recorders = [r for each in found for r in (each if isinstance(each, list) else [each]) if r]
    return [list(_mixtures(layer, recorders)) for layer in layers]


def _mixtures(layer: nn.Module, recorders: list[Any]) -> Iterator[Mixture]:
    for path, module in layer.named_modules():
        if hasattr(module, "_is_expert_parallel") and hasattr(module, "has_gate"):
            parent = layer.get_submodule(path.rpartition(".")[0])
            yield Mixture(path, module, parent, *_router(layer, recorders))


def _router(layer: nn.Module, recorders: list[Any]) -> tuple[nn.Module | None, int]:
    for recorder in recorders:
        kind = getattr(recorder, "target_class", None) or ()
        for path, module in layer.named_modules():
            if isinstance(module, kind) and (recorder.layer_name or "") in f".{path}":
                return module, recorder.index
    return None, 0
