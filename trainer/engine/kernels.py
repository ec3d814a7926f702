"""Which kernels a job's speed depends on. The profile's key and `doctor` both read this."""

from importlib import metadata
from importlib.util import find_spec

import torch

from trainer.backends.backend import backend_of
from trainer.config.schema import Config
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
_USUAL_HEADS = flash.Heads(queries=4, keys=2, size=128, windowed=False)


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
    heads = backend.attention_heads(config) or _USUAL_HEADS
    dtype = DTYPES[config.train.precision]
    return kernels.choice(device, dtype, heads, config.data.document_mask)
