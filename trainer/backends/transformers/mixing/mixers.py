"""Takes over the library's convolutions and recurrences, while a layer runs on a whole microbatch.

A model has them as functions of its own module, under names that all architectures share.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from trainer.backends.transformers.mixing.convolution import convolve
from trainer.backends.transformers.mixing.recurrence import (
    delta_rule,
    hollow_delta_rule,
    hollow_scan,
    state_space_scan,
)
from trainer.backends.transformers.mixing.running import Running

# Takes the running layer, the library's function, and that function's arguments.
Replacement = Callable[..., Any]


def _whole_mixer(running: Running, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A GPU's kernel for a whole mixer takes only whole rows. After None, the library goes on."""
    return None if running.batch.documents else function(*args, **options)


_DELTA_RULES = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
FOLLOWING_CHAINS: dict[str, Replacement] = {
    "causal_conv1d_fn": convolve,
    "mamba2_chunk_scan": state_space_scan,
    "mamba2_split_conv1d_scan_combined": _whole_mixer,
    **dict.fromkeys(_DELTA_RULES, delta_rule),
}
# For a trace of all that a layer does around its recurrence.
WITHOUT_RECURRENCES: dict[str, Replacement] = {
    **FOLLOWING_CHAINS,
    "mamba2_chunk_scan": hollow_scan,
    **dict.fromkeys(_DELTA_RULES, hollow_delta_rule),
}


class Mixer(NamedTuple):
    namespace: dict[str, Any]  # of a module of the library
    name: str
    replacement: Replacement


def mixers_in(
    layers: nn.Module, replacements: Mapping[str, Replacement] = FOLLOWING_CHAINS
) -> list[Mixer]:
    modules = dict.fromkeys(type(module).__module__ for module in layers.modules())
    return [
        Mixer(namespace, name, replacement)
        for namespace in (vars(sys.modules[module]) for module in modules)
        for name, replacement in replacements.items()
        if name in namespace
    ]


@contextmanager
def replaced(mixers: list[Mixer], running: Running) -> Iterator[None]:
    """Outside this, and so for the oracle, the library stays as it is."""
    functions = [mixer.namespace[mixer.name] for mixer in mixers]
    for mixer, function in zip(mixers, functions, strict=True):
        mixer.namespace[mixer.name] = partial(mixer.replacement, running, function)
    try:
        yield
    finally:
        for mixer, function in zip(mixers, functions, strict=True):
            mixer.namespace[mixer.name] = function
