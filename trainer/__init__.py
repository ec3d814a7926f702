"""Stagewise: pipeline-parallel training, driven by config."""

import os

# Otherwise `transformers` may fetch kernels from the hub and run them, in a custom model too.
os.environ["USE_HUB_KERNELS"] = "NO"

__all__: list[str] = []
__version__ = "0.3.0"
