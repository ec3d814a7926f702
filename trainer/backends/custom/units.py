"""A user's own model: a function that returns its units as plain modules."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from trainer.backends.custom.checks import blank_batch, changing_buffer, loss_growth
from trainer.backends.custom.decay import MapWeights, with_decay
from trainer.config import targets
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.blocks.block import UnitKind
from trainer.models.blocks.traced import TracedBlock
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn.batch import Batch, seed_of
from trainer.nn.linear import Linear, Projections
from trainer.nn.state import WeightSource
from trainer.nn.unit import RankContext, Unit

_LARGE = 2**20  # values; smaller parameters of other ranks are simply built and dropped


def _described(error: Exception) -> str:
    """The error, with the innermost line of the user's own code that led to it."""
    ours = (Path(__file__).parents[2], Path(torch.__file__).parent)
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not (
            frame.filename.startswith("<") or any(map(Path(frame.filename).is_relative_to, ours))
        )
    ]
    # The model may itself be an installed package.
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
    frames = own or [f for f in frames if Path(f.filename).is_relative_to(libraries[1])]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {str(error).strip().rstrip('.')}."


def _needs_values(error: Exception) -> bool:
    return any(sign in str(error).lower() for sign in ("meta", "data-dependent", "data dependent"))


class _NeedsValues(InputError):
    """The user's function cannot run on the meta device."""


def _call(model: ModelConfig) -> list[nn.Module]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a user's trainer.py shadows nothing
    try:
        function = targets.resolve(model._target_ or "")
    except InputError:
        raise
    except Exception as error:  # importing runs the user's module
        raise InputError(
            f"model._target_={model._target_} cannot be imported. {_described(error)} Name a "
            "function as module.function, with the module installed or in the working folder."
        ) from None
    try:
        units = list(function(**model.args))
    except Exception as error:
        # Only the arguments' names are shown, as their values may be secret.
        raise (_NeedsValues if _needs_values(error) else InputError)(
            f"model._target_={model._target_} failed when called with the model.args "
            f"[{','.join(map(str, model.args))}]. {_described(error)} It must return a list of "
            "modules."
        ) from None
    if len(units) < 2 or not all(isinstance(unit, nn.Module) for unit in units):
        raise InputError(
            f"model._target_={model._target_} must return two or more nn.Modules: the embedding, "
            "any layers, and the head."
        )
    return units


def _global_names(units: list[nn.Module]) -> dict[Tensor, str]:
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


def _without_values(units: list[nn.Module]) -> list[nn.Module]:
    """Move the units to the meta device, in fp32. Tied parameters stay tied."""
    blanks: dict[Tensor, nn.Parameter] = {}
    for param in _global_names(units):
        dtype = torch.float32 if param.is_floating_point() else param.dtype
        blank = torch.empty_like(param, dtype=dtype, device="meta")
        blanks[param] = nn.Parameter(blank, param.requires_grad)
    for layer in nn.ModuleList(units).modules():
        for name, held in layer._parameters.items():
            layer._parameters[name] = None if held is None else blanks[held]
    return [unit.to("meta") for unit in units]


def custom_spec(model: ModelConfig, seq_len: int) -> ModelSpec:
    """Runs the model on the meta device, which holds and computes nothing."""
    modules = _without_values(_sketch(model) or _call(model))
    names = _global_names(modules)
    batch = blank_batch(1, seq_len)
    x = tokens = batch.tokens
    if not any(param.requires_grad for param in names):
        raise InputError(f"model._target_={model._target_} has no parameter to train.")
    units = []
    hidden = 0
    vocabularies = []
    maps: set[str] = set()

    def note_table(table: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0] is tokens:
            vocabularies.append(vars(table)["num_embeddings"])

    for table in modules[0].modules():
        if isinstance(table, nn.Embedding):
            table.register_forward_pre_hook(note_table)
    for index, module in enumerate(modules):
        last = index == len(modules) - 1
        with MapWeights(module.parameters(), x) as weights:
            x, flops, kept = _trace(index, module, x, batch)
        maps.update(names[param] for param in weights.found)
        hidden = hidden or (x.shape[-1] if x.dim() else 1)
        if x.shape != (wanted := () if last else (1, seq_len, hidden)):
            what = "the summed loss, a scalar" if last else "(sequences, seq_len, hidden)"
            raise InputError(
                f"Unit {index} ({type(module).__name__}) of model._target_ returns shape "
                f"{tuple(x.shape)} for one sequence. It must return {what}: {wanted}."
            )
        own = dict(module.named_parameters())
        params = (
            ParamSpec(n, tuple(p.shape), "own", trainable=p.requires_grad) for n, p in own.items()
        )
        kind: UnitKind = "head" if last else "layer" if index else "embedding"
        printed = re.sub(" at 0x[0-9a-f]+", "", repr(module))  # addresses differ in every process
        block = TracedBlock(kind, hidden, tuple(params), printed, flops / seq_len, kept / seq_len)
        units.append(UnitSpec.of(str(index), block, **{n: names[p] for n, p in own.items()}))
    units = [with_decay(unit, maps) for unit in units]
    with_count, with_length = loss_growth(modules[-1], seq_len, hidden)
    if not with_count:
        raise InputError(
            f"The last unit of model._target_={model._target_} returns a mean, or another loss "
            "that does not grow in proportion to the tokens. Stagewise itself divides by their "
            'number. Return the sum, as with reduction="sum", and do not divide it by a count.'
        )
    warning = (
        f"Warning: the loss of model._target_={model._target_} does not grow with a sequence's "
        "length. That is right if it scores one token of each sequence. If it is a mean over the "
        "tokens, return their sum, because Stagewise itself divides by their number."
    )
    vocab = min(vocabularies, default=None)
    notices = () if with_length else (warning,)
    return ModelSpec("custom", tuple(units), hidden, vocab, notices=notices)


def _grouped_flops(a: torch.Size, b: torch.Size, *args: object, **options: object) -> int:
    """Each row of the first operand meets one group's matrix. torch counts no work for that."""
    return 2 * a.numel() * b[-1] // (a[0] if len(a) == 3 and len(b) == 2 else 1)


_GROUPED = {torch.ops.aten._grouped_mm: _grouped_flops}


class _GroupedInAnyPrecision(TorchDispatchMode):
    """On the meta device, torch knows the shape of a grouped product only in bf16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _GROUPED:
            return func(*args, **kwargs or {})
        a, b, *others = args
        return func(a.bfloat16(), b.bfloat16(), *others, **kwargs or {}).to(a.dtype)


def _trace(index: int, module: nn.Module, x: Tensor, batch: Batch) -> tuple[Tensor, float, float]:
    """The output, the FLOPs, and how many values the backward needs."""
    stashed: dict[torch.UntypedStorage, float] = {}

    def note(tensor: Tensor) -> Tensor:
        stashed[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() / 4
        return tensor

    def forward() -> Tensor:
        return module(x.detach().requires_grad_().clone() if index else x, batch)

    unit = f"Unit {index} ({type(module).__name__}) of model._target_"
    try:
        with (
            _GroupedInAnyPrecision(),
            FlopCounterMode(display=False, custom_mapping=_GROUPED) as counter,
            torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        ):
            y = forward()
        with _GroupedInAnyPrecision():
            changing = changing_buffer(module, forward)
    except Exception as error:
        advice = (
            " Planning runs it on the meta device, so its forward(hidden, batch) must not read "
            "tensors' values, and must make new tensors on hidden.device."
        )
        raise InputError(
            f"{unit} failed. {_described(error)}{advice if _needs_values(error) else ''}"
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
    return y, counter.get_total_flops(), sum(stashed.values())


def _spare_sizes(model: ModelConfig, wanted: Collection[int]) -> dict[int, int]:
    """Return the sizes of other ranks' large parameters, by the order of their creation."""
    with _on_new_parameter(lambda number, param: None) as order:
        sketch = _sketch(model)
    if not sketch:
        return {}
    own = {param for index in wanted for param in sketch[index].parameters()}
    held = set(_global_names(sketch))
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
    names = _global_names(modules)
    values = {names[p]: p.detach() for index in wanted for p in modules[index].parameters()}
    return {index: modules[index] for index in wanted}, lambda param, shard: values[param.name]


class Seeded(nn.Module):
    """Runs a user's unit with random numbers that recomputation and the layout do not change."""

    def __init__(self, unit: nn.Module, name: str) -> None:
        super().__init__()
        self.unit = unit
        self.name = name
        # A layer that the user's function put in eval mode stays there, whoever calls train().
        for layer in unit.modules():
            vars(layer).setdefault("_built_for_training", layer.training)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        draws = 0
        running = True

        def drop(layer: nn.Dropout, x: Tensor) -> Tensor:
            nonlocal draws
            if not (layer.training and 0 < layer.p < 1 and x.shape[:1] == batch.tokens.shape[:1]):
                return nn.Dropout.forward(layer, x)
            if not running:
                raise InputError(
                    f"Unit {self.name} of model._target_ recomputes an nn.Dropout itself, which "
                    "would draw other masks. Remove its checkpointing, and use memory=recompute."
                )
            draws += 1
            return x * batch.keep_mask(x.shape[1:], layer.p, self.name, draws) / (1 - layer.p)

        for layer in self.unit.modules():
            layer.training = batch.dropout_seed is not None and vars(layer).get(
                "_built_for_training", True
            )
            if type(layer) is nn.Dropout:
                vars(layer)["forward"] = partial(drop, layer)
        torch.manual_seed(seed_of(batch.dropout_seed, batch.first, self.name))
        y = self.unit(x.clone(), batch)  # the unit may work in place
        running = False
        return y


class CustomUnit(Unit):
    def __init__(self, spec: UnitSpec, context: RankContext, selective: bool = False) -> None:
        super().__init__(spec, context, selective)
        module = context.users_units[spec.name]
        ours: dict[Any, Any] = dict(zip(module.parameters(), self.own.values(), strict=True))
        for layer in module.modules():
            for name, param in layer._parameters.items():
                layer._parameters[name] = ours.get(param)
            if type(layer) is nn.Linear and "weight" in layer._parameters:
                vars(layer)["forward"] = partial(self._linear, layer)
        self.seeded = Seeded(module.to(context.device), self.name)

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return nn.Linear.forward(layer, x)
        flat = x.reshape(-1, x.shape[-1])
        (y,) = Projections(self.context, [Linear(layer.weight, layer.bias)])(flat)
        return y.view(*x.shape[:-1], y.shape[-1])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.seeded(x, batch)
        return y if self.block.kind == "head" else y.to(self.context.dtype)
