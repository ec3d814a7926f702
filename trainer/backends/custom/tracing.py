"""Runs one of the user's units on the meta device, to find its costs and check its contract."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.flop_counter import FlopCounterMode

from trainer.backends.custom.building import needs_values
from trainer.backends.custom.decay import MapWeights
from trainer.backends.tracing import (
    GROUPED_MM,
    Observer,
    Operation,
    Tracer,
    grouped_flops,
    tensors_in,
)
from trainer.config.targets import describe_error
from trainer.errors import InputError
from trainer.nn.batch import Batch


class Trace(NamedTuple):
    output: Tensor
    flops: float
    stashed_values: float
    map_weights: set[Tensor]


def trace(index: int, module: nn.Module, x: Tensor, batch: Batch) -> Trace:
    weights = MapWeights(module.parameters(), x)
    stashed: dict[torch.UntypedStorage, float] = {}

    def note(tensor: Tensor) -> Tensor:
        stashed[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() / 4
        return tensor

    def forward() -> Tensor:
        return module(x.detach().requires_grad_().clone() if index else x, batch)

    unit = f"Unit {index} ({type(module).__name__}) of model._target_"
    try:
        with (
            Tracer(weights.observe),
            FlopCounterMode(display=False, custom_mapping={GROUPED_MM: grouped_flops}) as counter,
            torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        ):
            y = forward()
        changing = _changing_buffer(module, forward, weights.observe)
    except Exception as error:
        advice = (
            " Planning runs it on the meta device, so its forward(hidden, batch) must not read "
            "tensors' values, and must make new tensors on hidden.device."
        )
        raise InputError(
            f"{unit} failed. {describe_error(error)}{advice if needs_values(error) else ''}"
        ) from None
    if not isinstance(y, Tensor):
        raise InputError(f"{unit} returned a {type(y).__name__}. It must return one tensor.")
    if changing:
        raise InputError(
            f"{unit} changes {changing} as it runs. Checkpoints and replicas would lose that "
            "change, so buffers and frozen parameters must stay constant. Use a layer without "
            "running statistics, such as nn.LayerNorm, or freeze them with .eval() in the function."
        )
    for held in (*module.parameters(), *module.buffers()):
        stashed.pop(held.untyped_storage(), None)
    return Trace(y, counter.get_total_flops(), sum(stashed.values()), weights.found)


def _changing_buffer(
    module: nn.Module, forward: Callable[[], object], also: Observer
) -> str | None:
    """The name of a buffer or frozen parameter that `forward` changes.

    Call this after a first forward pass, in which a unit may fill its caches.
    """

    def constants() -> Iterator[tuple[str, torch.UntypedStorage]]:
        frozen = [(name, p) for name, p in module.named_parameters() if not p.requires_grad]
        return ((name, t.untyped_storage()) for name, t in (*module.named_buffers(), *frozen))

    written: set[torch.UntypedStorage] = set()

    def note_writes(operation: Operation) -> None:
        for argument in operation.func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                targets = tensors_in(operation.argument(argument.name))
                written.update(tensor.untyped_storage() for tensor in targets)

    for name, layer in module.named_modules():
        # The operation behind these layers does not declare that it writes their statistics.
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            return f"{name}.running_mean".lstrip(".")
    before = dict(constants())
    with Tracer(note_writes, also):
        forward()
    changed = (n for n, now in constants() if now is not before.get(n) or now in written)
    return next(changed, None)
