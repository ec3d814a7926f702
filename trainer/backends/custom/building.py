"""Calls the user's function, which returns the model's units as plain modules."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.config.schema import ModelConfig
from trainer.config.targets import describe_error, resolve
from trainer.errors import InputError
from trainer.nn.state import WeightSource

_LARGE = 2**20  # values; smaller parameters of other ranks are simply built and dropped


def needs_values(error: Exception) -> bool:
    return any(sign in str(error).lower() for sign in ("meta", "data-dependent", "data dependent"))


class _NeedsValues(InputError):
    """The user's function cannot run on the meta device."""


def _call(model: ModelConfig) -> list[nn.Module]:
    function = resolve(model._target_ or "", "model._target_")
    try:
        units = list(function(**model.args))
    except Exception as error:
        # Only the arguments' names are shown, as their values may be secret.
        raise (_NeedsValues if needs_values(error) else InputError)(
            f"model._target_={model._target_} failed when called with the model.args "
            f"[{','.join(map(str, model.args))}]. {describe_error(error)} It must return a list of "
            "modules."
        ) from None
    if len(units) < 2 or not all(isinstance(unit, nn.Module) for unit in units):
        raise InputError(
            f"model._target_={model._target_} must return two or more nn.Modules: the embedding, "
            "any layers, and the head."
        )
    return units


def global_names(units: list[nn.Module]) -> dict[Tensor, str]:
    """A tied parameter is named after the first unit that holds it."""
    names: dict[Tensor, str] = {}
    for index, unit in enumerate(units):
        for name, param in unit.named_parameters():
            names.setdefault(param, f"{index}.{name}")
    return names


@contextmanager
def _on_new_parameter(action: Callable[[int, Tensor], object]) -> Iterator[dict[Tensor, int]]:
    order: dict[Tensor, int] = {}

    def hook(module: nn.Module, name: str, param: Tensor | None) -> None:
        if param is not None and param not in order:
            order[param] = len(order)
            action(order[param], param)

    with register_module_parameter_registration_hook(hook):
        yield order


def _sketch(model: ModelConfig) -> list[nn.Module] | None:
    """Build the units on the meta device. Return None if the function needs real tensors, as
    `from_pretrained` does."""
    with suppress(_NeedsValues), torch.device("meta"):
        return _call(model)
    return None


def meta_units(model: ModelConfig) -> list[nn.Module]:
    """The units on the meta device, in fp32. Tied parameters stay tied."""
    units = _sketch(model) or _call(model)
    blanks: dict[Tensor, nn.Parameter] = {}
    for param in global_names(units):
        dtype = torch.float32 if param.is_floating_point() else param.dtype
        blank = torch.empty_like(param, dtype=dtype, device="meta")
        blanks[param] = nn.Parameter(blank, param.requires_grad)
    for layer in nn.ModuleList(units).modules():
        for name, held in layer._parameters.items():
            layer._parameters[name] = None if held is None else blanks[held]
    return [unit.to("meta") for unit in units]


def _spare_sizes(model: ModelConfig, wanted: Collection[int]) -> dict[int, int]:
    """Return the sizes of other ranks' large parameters, by the order of their creation."""
    with _on_new_parameter(lambda number, param: None) as order:
        sketch = _sketch(model)
    if not sketch:
        return {}
    own = {param for index in wanted for param in sketch[index].parameters()}
    held = set(global_names(sketch))
    # A parameter that was never registered is a deep copy, whose original must stay intact.
    others = held - own if held <= set(order) else set()
    return {order[p]: p.numel() for p in others if p.numel() >= _LARGE}


def users_units(
    model: ModelConfig, seed: int, wanted: Collection[int]
) -> tuple[dict[int, nn.Module], WeightSource]:
    """The wanted units, initialised by the user's code exactly as in one process.

    All of that code runs, so that it draws the same random numbers on every rank, but the large
    parameters of other ranks' units share one scratch buffer.
    """
    spare = _spare_sizes(model, wanted)
    scratch = torch.empty(max(spare.values(), default=0))

    def share(number: int, param: Tensor) -> None:
        if number in spare and param.dtype == scratch.dtype:
            param.data = scratch[: param.numel()].view(param.shape)

    with torch.random.fork_rng(devices=[]), _on_new_parameter(share):
        torch.manual_seed(seed)
        modules = _call(model)
    names = global_names(modules)
    values = {names[p]: p.detach() for index in wanted for p in modules[index].parameters()}
    return {index: modules[index] for index in wanted}, lambda param, shard: values[param.name]
