"""Trains a model through the modules of `transformers`, where no native family computes it."""

import os

# Otherwise the library may fetch kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "NO"
