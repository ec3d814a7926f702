"""Lets flash-linear-attention take segments of any lengths in one call, if it proves that it can.

It is reached through the library's own function, which passes on the arguments that it knows.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer import console
from trainer.data.documents import Counts
from trainer.nn.attention.flash import differing
from trainer.nn.batch import to_device

KERNEL_CHUNK = 64  # tokens

Form = tuple[torch.Size, torch.dtype]  # of one token's part of an input

_PROBE_LENGTHS = [70, 90]  # each has two chunks, and ends inside one
_PROBE_DECAY = 0.02  # so slow that the first state still matters at the end


class Edges(NamedTuple):
    """Segments end to end, under fla's names. The last two spare the host a wait in it."""

    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    chunk_indices: Tensor  # a row for each chunk: its segment, and its number in that

    @classmethod
    def of(cls, lengths: Counts, device: torch.device) -> "Edges":
        edges = np.append(0, np.cumsum(lengths))
        counts = -(-lengths // KERNEL_CHUNK)
        segments = np.repeat(np.arange(len(lengths)), counts)
        numbers = np.arange(len(segments)) - (np.cumsum(counts) - counts)[segments]
        chunks = to_device(np.column_stack([segments, numbers]), device)
        return cls(to_device(edges, device), torch.from_numpy(edges), chunks)


@cache
def takes_edges(function: Callable[..., Any], device: torch.device, forms: Sequence[Form]) -> bool:
    """The first such question probes the kernel. The host waits, as it does while Triton tunes."""
    try:
        reason = mismatch(function, device, forms)
    except Exception as error:  # each version fails in its own way
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        reason = f"it fails with {type(error).__name__}: {cause}"
    if reason:
        console.say(
            f"flash-linear-attention gets padded rows in place of cu_seqlens, because {reason}. "
            "That is slower, and a newer version may avoid it."
        )
    return reason is None


@torch.enable_grad()
def mismatch(
    function: Callable[..., Any], device: torch.device, forms: Sequence[Form]
) -> str | None:
    """Run both directions on two segments in one call, and compare with a call for each."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def run(*parts: Tensor, **options: Any) -> Any:
        options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return function(*parts[:3], g=parts[3], beta=parts[4], **options)

    q, k, v, g, beta = (random(1, sum(_PROBE_LENGTHS), *shape).to(dtype) for shape, dtype in forms)
    inputs = [x.requires_grad_() for x in (q, k, v, -_PROBE_DECAY * g.abs(), beta.sigmoid())]
    states = random(len(_PROBE_LENGTHS), v.shape[2], k.shape[3], v.shape[3]).requires_grad_()
    grads = random(*v.shape).to(v.dtype), random(*states.shape)
    edges = Edges.of(np.array(_PROBE_LENGTHS), device)
    together = run(*inputs, initial_state=states, **edges._asdict())
    segments = zip(states.split(1), *(x.split(_PROBE_LENGTHS, 1) for x in inputs), strict=True)
    outputs, lasts = zip(*(run(*parts, initial_state=own) for own, *parts in segments), strict=True)
    found, wanted = (
        (*results, *torch.autograd.grad(results, [*inputs, states], grads))
        for results in (together, (torch.cat(outputs, 1), torch.cat(lasts)))
    )
    given = "queries", "keys", "values", "decay", "rate", "first state"
    names = "output", "last state", *(f"gradient of the {name}" for name in given)
    return differing(names, found, wanted)
