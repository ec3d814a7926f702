"""Which kernels a job's speed depends on. The profile's key and `doctor` both read this."""

from importlib import metadata
from importlib.util import find_spec
from itertools import product

import torch

from trainer.backends.backend import backend_of
from trainer.config.schema import Config
from trainer.data.tree.batching import Batching
from trainer.models.blocks.library import LibraryBlock
from trainer.models.units import ModelSpec
from trainer.nn.attention import flash, kernels
from trainer.nn.unit import DTYPES

# By the module that is imported, the distributions that may bring it.
_PACKAGES = {
    "transformers": ("transformers",),
    "triton": ("triton",),
    "bitsandbytes": ("bitsandbytes",),
    "flash_attn": ("flash-attn-4", "flash-attn"),
    "flash_attn_interface": ("flash-attn-3",),
    "fla": ("fla-core", "flash-linear-attention"),
    "mamba_ssm": ("mamba-ssm",),
    "causal_conv1d": ("causal-conv1d",),
}


def package_versions() -> dict[str, str]:
    """The installed packages that bring kernels or choose among them. None is imported."""
    return {module: _version(names) for module, names in _PACKAGES.items() if find_spec(module)}


def _version(distributions: tuple[str, ...]) -> str:
    found = (each.version for name in distributions for each in metadata.distributions(name=name))
    return next(found, "unknown")  # a source folder on the path has none


def attention_kernel(config: Config, model: ModelSpec, device: torch.device) -> flash.Choice:
    """The kernel that serves the model's attention on this device."""
    backend = backend_of(model)
    if name := backend.attention_name():
        return flash.Choice(name, None, ())
    heads = backend.attention_heads(config) or kernels.USUAL_HEADS
    dtype = DTYPES[config.train.precision]
    return kernels.choice(device, dtype, heads, config.data.document_mask)


def probe_for_sinks(config: Config, model: ModelSpec, device: torch.device) -> None:
    """Check the kernel that attention with sinks needs, so that no step waits for it."""
    blocks = (block for block in model.blocks.values() if isinstance(block, LibraryBlock))
    has_sinks = any(each.has_sinks for block in blocks for each in block.attended)
    if has_sinks and device.type == "cuda" and config.train.precision == "bf16":
        kernels.varlen_serves_sinks(device)


def probe_for_trees(
    config: Config, model: ModelSpec, batching: Batching | None, device: torch.device
) -> None:
    """Check and build each attention kernel that a tree may ask for, so that no step waits for it.

    Where the heads are not known yet, a newer FlashAttention is checked at its first call.
    Without a `batching`, the trees are slices of rows.
    """
    backend = backend_of(model)
    if device.type != "cuda" or config.train.precision != "bf16" or backend.attention_name():
        return
    shares = batching is None or batching.share_prefixes or batching.slices
    if shares:
        kernels.varlen_serves_chains(device)
    if heads := backend.attention_heads(config):
        has_window = bool(model.architecture and model.architecture.sliding_window)
        for windowed, shared in product({False, has_window}, {False, shares}):
            variant = heads._replace(windowed=windowed, shared=shared)
            kernels.choice(device, torch.bfloat16, variant, packed=True)
