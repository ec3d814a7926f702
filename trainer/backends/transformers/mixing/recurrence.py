"""Runs the library's recurrences over a microbatch, level by level. States are in fp32."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends.transformers.mixing.chains import chain_lengths, spread, take
from trainer.backends.transformers.mixing.fla import KERNEL_CHUNK, takes_edges
from trainer.backends.transformers.mixing.levels import Call, levels_of
from trainer.backends.transformers.mixing.running import Running
from trainer.models.blocks.recurrence import Recurrence
from trainer.nn.attention.keys import rebuilding

# Takes a call, its inputs and its first states, and gives its outputs and its last states.
Advance = Callable[[Call, Sequence[Tensor], Tensor | None], tuple[Tensor, Any]]


def delta_rule(
    running: Running,
    function: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes the place of a gated delta rule, whose inputs are (sequences, seq_len, heads, …)."""
    inputs = query, key, value, g, beta
    # The kernels keep the inputs, the summed decay, and two products within each chunk.
    products = 2 * value.shape[2] * KERNEL_CHUNK * value.itemsize
    stashed = _token_bytes(*inputs, g) + products
    _note(running, "fla", KERNEL_CHUNK, value, key.shape[3], stashed)
    if running.batch.documents is None:
        return function(query, key, value, g=g, beta=beta, **options)
    has_kernel = _has_kernel("fla", query)

    def advance(call: Call, parts: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Any]:
        own: dict[str, Any] = {"initial_state": state, "output_final_state": call.is_continued}
        if call.edges:
            own |= call.edges._asdict()
        elif not has_kernel:
            own["chunk_size"] = _even_chunk(call.length, KERNEL_CHUNK)
        return function(*parts[:3], g=parts[3], beta=parts[4], **options | own)

    forms = tuple((x.shape[2:], x.dtype) for x in inputs)
    is_ragged = has_kernel and takes_edges(function, query.device, forms)
    return _by_levels(running, advance, inputs, is_ragged), None


def state_space_scan(
    running: Running,
    function: Callable[..., Any],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    **options: Any,
) -> Tensor:
    """Takes the place of Mamba-2's scan, whose `x` is (sequences, seq_len, heads, head_dim)."""
    stashed = _token_bytes(x, x, B, C) + 8 * x.shape[2]  # with the output, time step and decay
    _note(running, "mamba_ssm", chunk_size, x, B.shape[3], stashed)
    if running.batch.documents is None:
        return function(x, dt, A, B, C, chunk_size=chunk_size, **options)
    # The time step is finished here, since padding leaves a state alone only with a step of 0.
    dt = dt.float()
    if (bias := options.pop("dt_bias", None)) is not None:
        dt = dt + bias
    if options.pop("dt_softplus", False):
        dt = F.softplus(dt)
    dt = dt.clamp(*options.pop("dt_limit", (0.0, None)))
    has_kernel = _has_kernel("mamba_ssm", x)

    def advance(call: Call, parts: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Any]:
        own = {"initial_states": state, "return_final_states": True}
        chunk = chunk_size if has_kernel else _even_chunk(call.length, chunk_size)
        return function(*parts[:2], A, *parts[2:], chunk_size=chunk, **options | own)

    return _by_levels(running, advance, (x, dt, B, C), is_ragged=False)


class _Hollow(torch.autograd.Function):
    """Gives a tensor like its first input. It computes nothing and stashes nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.forms = [(x.shape, x.dtype) for x in inputs]
        return inputs[0].new_empty(inputs[0].shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.forms)


def hollow_delta_rule(
    running: Running,
    function: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    return _Hollow.apply(value, query, key, g, beta), None


def hollow_scan(
    running: Running, function: Callable[..., Any], *inputs: Tensor, **options: Any
) -> Tensor:
    return _Hollow.apply(*inputs)


def _token_bytes(*tensors: Tensor) -> int:
    return sum(x.shape[2:].numel() * x.itemsize for x in tensors)


def _note(
    running: Running, package: str, chunk: int, values: Tensor, key_dim: int, stashed_bytes: int
) -> None:
    outputs = values.shape[2:].numel()
    is_packed = running.batch.documents is not None
    running.mixed.append("recurrence")
    running.recurrences.append(
        Recurrence(package, chunk, key_dim * outputs, outputs, stashed_bytes, is_packed)
    )


def _has_kernel(package: str, x: Tensor) -> bool:
    """The library imports these packages where they are installed, and calls them on a GPU."""
    return x.is_cuda and sys.modules.get(package) is not None


def _even_chunk(length: int, most: int) -> int:
    """The library's PyTorch forms pad a length to whole chunks, and take chunks of any size."""
    count = -(-length // most)
    return -(-length // count)


def _by_levels(
    running: Running, advance: Advance, inputs: Sequence[Tensor], is_ragged: bool
) -> Tensor:
    step = running.step
    batch = running.batch
    name = next(running.names)
    calls, slots, exit_states = batch.derived(levels_of, chain_lengths(batch), is_ragged)
    sizes = [call.rows * call.length for call in calls]
    columns = [x.flatten(0, 1) for x in inputs]
    if slots is not None:
        columns = list(map(partial(spread, slots=slots, length=sum(sizes)), columns))
    states = [lent for (lent,) in step.borrow(batch, name, *inputs) if len(lent)]
    outputs = []
    for call, *parts in zip(calls, *(x.split(sizes) for x in columns), strict=True):
        rows = [x.unflatten(0, (call.rows, call.length)) for x in parts]
        with _first_states(states, call.first_states) as first:
            output, last = advance(call, rows, first)
        outputs.append(output.flatten(0, 1))
        if call.is_continued:
            states.append(last)
    step.lend(batch, name, _picked(states, exit_states) if len(exit_states) else torch.empty(0))
    y = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    y = y if slots is None else y.index_select(0, slots)
    return y.unflatten(0, inputs[0].shape[:2])


@contextmanager
def _first_states(states: list[Tensor], numbers: Tensor | None) -> Iterator[Tensor | None]:
    """Siblings get copies of their parent's state. The backward picks them again."""
    if numbers is None:
        yield None
        return
    first = _picked(states, numbers)
    with rebuilding((first, partial(_picked, [state.detach() for state in states], numbers))):
        yield first


def _picked(states: list[Tensor], numbers: Tensor) -> Tensor:
    zeros = states[0].new_zeros(1, *states[0].shape[1:])
    return take(torch.cat([zeros, *states]), numbers)
